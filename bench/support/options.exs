defmodule Bench.Options do
  @moduledoc "The command line that the benchmarks share. bench/README.md explains it."

  @switches [ours: :boolean, quick: :boolean, engines: :boolean, engine: :string] ++
              [
                small: :boolean,
                kernels: :boolean,
                keep: :string,
                xla: :keep,
                client: :string,
                jit: :keep
              ]

  defp parsed, do: OptionParser.parse!(System.argv(), strict: @switches)

  @doc "Whether a row is asked for: its name has one of the given words, or none is given."
  @spec wanted?(String.t()) :: boolean
  def wanted?(name) do
    words = Enum.map(elem(parsed(), 1), &String.downcase/1)
    words == [] or String.contains?(String.downcase(name), words)
  end

  @spec on?(:ours | :quick | :engines | :small | :kernels) :: boolean
  def on?(switch), do: Keyword.get(elem(parsed(), 0), switch, false)

  @doc "Every value that was given for a switch."
  @spec values(:keep | :xla | :client | :jit) :: [String.t()]
  def values(switch), do: Keyword.get_values(elem(parsed(), 0), switch)

  @doc "The engine that `--engine` names, if any."
  @spec engine() :: :auto | :native | :xla | nil
  def engine do
    case elem(parsed(), 0)[:engine] do
      nil -> nil
      name when name in ~w(auto native xla) -> String.to_atom(name)
      other -> Mix.raise("--engine must be auto, native or xla, got: #{other}")
    end
  end

  @doc "The compiler's options for an engine, where `nil` is the default."
  @spec jit(atom) :: keyword
  def jit(engine \\ engine()), do: if(engine, do: [engine: engine], else: [])
end
