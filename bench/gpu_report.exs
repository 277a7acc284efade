# `make gpu-report`. bench/README.md has the method and the options.

Code.require_file("support/load.exs", __DIR__)

for file <- ~w(libraries hlo hlo/traffic hlo/cost hlo/dump gpu_compiler),
    do: Code.require_file("../test/support/core/#{file}.ex", __DIR__)

Bench.Nodes.require_files(
  ~w(support/client architectures/catalogue architectures/program) ++
    Enum.map(~w(least compilation tables targets), &"gpu_report/#{&1}")
)

alias Bench.GpuReport.{Compilation, Tables, Targets}
alias Bench.{Options, Table}

Bench.Client.add_device()

[llama | others] = Bench.Architectures.Catalogue.all(:full)
short = Targets.with_short_prompt(llama)
quantized = for format <- [:q4_0, :q4_k], do: Targets.quantized(short, format)

compiled =
  for model <- [llama, short] ++ quantized ++ others,
      Options.wanted?(model.name),
      compilation = Table.attempt(model.name, fn -> Compilation.run(model) end),
      into: %{} do
    Tables.print(compilation)
    {model, compilation}
  end

missed = Targets.print(compiled[llama], compiled[short], compiled[hd(quantized)])
Table.finish()
missed == [] || Mix.raise("These targets were missed: #{Enum.join(missed, "; ")}")
