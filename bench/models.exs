# `make bench-models`. bench/README.md has the method and the options.

Code.require_file("support/load.exs", __DIR__)

Bench.Nodes.require_files(
  Enum.map(~w(ours catalogue contest report from_file quantized), &"models/#{&1}")
)

alias Bench.Models.{Catalogue, Contest, Report}
alias Bench.{Files, Options, Python, Table}

limits =
  Files.cached("limits", not Options.on?(:ours), fn _ ->
    Python.ask_once(["limits"], ["measure"])
  end)

IO.puts("""
#{Table.describe_machine()}, Bumblebee #{Application.spec(:bumblebee, :vsn)}.
It reads memory at #{Table.digits(limits["bandwidth"] / 1.0e9)} GB/s, \
and multiplies f32 matrices at #{Table.digits(limits["flops"] / 1.0e9)} GFLOP/s.\
""")

attempt = fn name, fun ->
  if Options.wanted?(name) do
    IO.puts(:stderr, "Running #{name}")
    Table.attempt(name, fun)
  end
end

contests =
  for model <- Catalogue.all(),
      contest = attempt.(model.name, fn -> Contest.run(model) end),
      do: contest

in_bf16 = Enum.find(Catalogue.all(), &(&1.spec[:type] == "bf16"))
shared = attempt.("shared weights", fn -> Contest.shared_weights(in_bf16) end)
short = attempt.("short answers", fn -> Contest.short_answers(in_bf16) end)

Report.steady(contests, limits)
if short, do: Report.short_answers(short)
Report.first_results(contests)
Report.memory(contests)
Report.checks(contests)
Table.attempt("quantized files", fn -> Bench.Models.Quantized.report(contests) end)
if shared, do: Report.shared_weights(shared)
attempt.("parameters from a file", &Bench.Models.FromFile.run/0)
if Options.on?(:engines), do: Report.compare_engines(contests)
Table.finish()
