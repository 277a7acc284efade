# `make bench` runs every row. `make bench ARGS=matmul` runs those whose names contain a word.

Code.ensure_loaded?(Nx) || Mix.raise("the benchmarks go through Nx, which is not installed")
Code.require_file("../examples/support/peer.exs", __DIR__)

for file <- ~w(harness eager compiled embeddings sharing scaling schedulers chart),
    do: Code.require_file("#{file}.exs", __DIR__)

Nx.global_default_backend({EXLA.Backend, client: :host})
Application.put_env(:exla, :default_client, :host)
EXLA.Client.fetch!(:host)

# This sees any process that keeps a normal scheduler for over 2 ms, whatever the cause.
monitor = spawn(fn -> Process.sleep(:infinity) end)
:erlang.system_monitor(monitor, long_schedule: 2)

[_, processor] =
  Regex.run(~r/model name\s*: (.*)/, File.read!("/proc/cpuinfo")) || [nil, "unknown"]

Bench.start_table("#{processor}, #{System.schedulers_online()} cores")

Enum.each(
  [Bench.Eager, Bench.Compiled, Bench.Embeddings, Bench.Sharing, Bench.Scaling, Bench.Schedulers],
  & &1.run()
)

{:messages, events} = Process.info(monitor, :messages)
IO.puts("\nSchedules of over 2 ms, by where they ended:")

for {place, times} <- Enum.group_by(events, &elem(&1, 3)[:out], &elem(&1, 3)[:timeout]) do
  IO.puts("  #{inspect(place)}: #{length(times)}, at most #{Enum.max(times)} ms")
end

if path = System.get_env("BENCH_CHART"),
  do: File.write!(path, Bench.Chart.svg(Process.get(:rows)))
