defmodule EXLA.Defn.Compiled do
  @moduledoc false
  # What the cache keeps of a function, and how it is run. The cache copies it on every call, so it
  # holds no more than a run needs.

  alias EXLA.Defn.{Callbacks, Captures, Lower, Options, Trace}
  alias EXLA.{Executable, Native, NIF, Tensors}
  alias Nx.Defn.Composite

  @enforce_keys [
    :executable,
    :device,
    :used,
    :output,
    :callbacks,
    :takes_captures?,
    :hides_captures?,
    :fill?
  ]
  defstruct @enforce_keys

  @type t :: %__MODULE__{
          executable: Executable.t(),
          device: {non_neg_integer, boolean},
          used: :all | [non_neg_integer],
          output: term,
          callbacks: tuple,
          takes_captures?: boolean,
          hides_captures?: boolean,
          fill?: boolean
        }

  @spec new(Executable.t(), Lower.result(), Trace.t(), Options.t()) :: t
  def new(executable, lowered, trace, options) do
    kept = {shards(lowered.output, executable), List.to_tuple(lowered.callbacks)}
    {output, callbacks} = hidden = Captures.hide(kept, trace)

    %__MODULE__{
      executable: %{executable | parameters: [], results: []},
      device: Executable.device(options.client, options.device_id),
      used: if(length(lowered.used) == length(trace.parameters), do: :all, else: lowered.used),
      output: output,
      callbacks: callbacks,
      takes_captures?: trace.hidden != [],
      hides_captures?: hidden !== kept,
      fill?: options.fill
    }
  end

  defp shards(output, %{partitions: 1}), do: output

  defp shards(output, %{results: typespecs}) do
    resize = fn template, [%{shape: shape} | rest] ->
      {%{Nx.devectorize(template) | shape: shape}, rest}
    end

    output |> Composite.traverse(typespecs, resize) |> elem(0)
  end

  @doc "Takes a list of functions that give tensors for each run, or for each device if it is sharded."
  @spec run(t, [Captures.t()], map, [[(-> Nx.Tensor.t())]]) :: list
  def run(%__MODULE__{hides_captures?: true} = compiled, captures, hooks, lists) do
    {output, callbacks} = Captures.restore({compiled.output, compiled.callbacks}, captures)

    restored = %{compiled | output: output, callbacks: callbacks, hides_captures?: false}
    run(restored, captures, hooks, lists)
  end

  def run(%__MODULE__{executable: %{ref: ref} = executable} = compiled, captures, hooks, lists)
      when node(ref) != node() do
    local = %{compiled | executable: Executable.localize(executable), device: {0, true}}
    run(local, captures, hooks, lists)
  end

  def run(%__MODULE__{executable: %{partitions: 1}} = compiled, captures, hooks, lists) do
    %{executable: %{ref: ref}, device: device, fill?: fill?, callbacks: callbacks} = compiled
    serve = if callbacks != {}, do: &Callbacks.run(elem(callbacks, &1), &2, hooks)

    for arguments <- lists do
      ref
      |> Executable.invoke(operands(compiled, arguments, captures), device, fill?, serve)
      |> fill(compiled.output)
    end
  end

  def run(%__MODULE__{executable: %{ref: ref}} = compiled, captures, _hooks, lists) do
    shards = Enum.map(lists, &operands(compiled, &1, captures))

    for results <- Native.call!(&NIF.program_run_sharded(&1, ref, shards)),
        do: fill(results, compiled.output)
  end

  # An argument that the program does not use is never loaded, which matters to lazy containers.
  defp operands(%{takes_captures?: true} = compiled, arguments, captures) do
    operands(
      %{compiled | takes_captures?: false},
      arguments ++ Enum.map(captures, &fn -> Captures.tensor(&1) end),
      []
    )
  end

  defp operands(%{used: :all}, arguments, _captures),
    do: for(argument <- arguments, do: Tensors.operand(argument.()))

  defp operands(%{used: used}, arguments, _captures) do
    arguments = List.to_tuple(arguments)
    for position <- used, do: Tensors.operand(elem(arguments, position).())
  end

  @doc "Puts buffers from the NIF into a container of templates."
  @spec fill(list, term) :: term
  def fill([native], %Nx.Tensor{} = template), do: Tensors.from_native(template, native)

  def fill(natives, templates) do
    templates
    |> Composite.traverse(natives, fn template, [native | rest] ->
      {Tensors.from_native(template, native), rest}
    end)
    |> elem(0)
  end
end
