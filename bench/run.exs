# `make bench`. bench/README.md has the method and the options.

Code.require_file("support/load.exs", __DIR__)

sections =
  ~w(eager programs compiled building embeddings sharing groups scaling schedulers load sweep_rows sweep)

Bench.Nodes.require_files(
  ~w(support/contest support/report support/chart) ++ Enum.map(sections, &"sections/#{&1}")
)

alias Bench.{Chart, Report, Table}

Nx.global_default_backend({EXLA.Backend, client: :host})
Application.put_env(:exla, :default_client, :host)
EXLA.Client.fetch!(:host)

# This sees any process that keeps a normal scheduler for over 2 ms, whatever the cause.
monitor = spawn(fn -> Process.sleep(:infinity) end)
:erlang.system_monitor(monitor, long_schedule: 2)

IO.puts("#{Table.describe_machine()}.")
Report.start_table("Operations, programs and sharing")

Enum.each(
  [Bench.Eager, Bench.Compiled, Bench.Building, Bench.Embeddings] ++
    [Bench.Sharing, Bench.Groups, Bench.Scaling, Bench.Schedulers, Bench.Load, Bench.Sweep],
  & &1.run()
)

Report.compare_engines()

{:messages, events} = Process.info(monitor, :messages)
places = Enum.group_by(events, &elem(&1, 3)[:out], &elem(&1, 3)[:timeout])
IO.puts(:stderr, "\n#{length(events)} schedules took over 2 ms. The longest ended in:")

for {place, times} <- places |> Enum.sort_by(&Enum.max(elem(&1, 1)), :desc) |> Enum.take(8),
    do: IO.puts(:stderr, "  #{inspect(place)}: #{length(times)}, at most #{Enum.max(times)} ms")

if path = System.get_env("BENCH_CHART"), do: File.write!(path, Chart.svg(Report.kept(:chart)))
Table.finish()
