# The eager ops and compiled programs of `make bench`, with EXLA, JAX and PyTorch all on the GPU.

for file <- ~w(harness eager compiled), do: Code.require_file("#{file}.exs", __DIR__)

Application.put_env(:exla, :default_client, :cuda)
Nx.global_default_backend(EXLA.Backend)
# The three share the card.
System.put_env("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
System.put_env("BENCH_DEVICE", System.get_env("BENCH_DEVICE", "cuda"))

{:ok, {_version, [{gpu, _} | _]}} = EXLA.Native.await(&EXLA.NIF.driver_describe/1)
Bench.start_table(gpu)
Bench.Eager.ops(PyTorch: "torch", JAX: "jax")
Bench.Compiled.programs()
