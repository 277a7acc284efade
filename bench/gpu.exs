# The eager ops and compiled programs of `make bench`, with EXLA, JAX and PyTorch all on the GPU.

Code.require_file("../examples/support/peer.exs", __DIR__)
for file <- ~w(harness eager compiled), do: Code.require_file("#{file}.exs", __DIR__)

Application.put_env(:exla, :default_client, :cuda)
Nx.global_default_backend(EXLA.Backend)
# The three share the card.
System.put_env("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
System.put_env("BENCH_DEVICE", System.get_env("BENCH_DEVICE", "cuda"))

{:ok, {_version, [{gpu, _} | _]}} = EXLA.Native.await(&EXLA.NIF.driver_describe/1)
Bench.start_table(gpu)

# A machine with only JAX's wheels has no PyTorch.
find_torch = "import importlib.util as u; exit(not u.find_spec('torch'))"
{_, status} = System.cmd(System.fetch_env!("BENCH_PYTHON"), ["-c", find_torch])
Bench.Eager.ops(if(status == 0, do: [PyTorch: "torch"], else: []) ++ [JAX: "jax"])
Bench.Compiled.programs()
