defmodule EXLA.Defn.Compiled do
  @moduledoc false
  # What the cache keeps of a function, and how it is run. The cache copies it on every call, so it
  # holds no more than a run needs.

  alias EXLA.Defn.{Callbacks, Captures, Lower, Options, Trace}
  alias EXLA.{Executable, Native, Run, Tensors, Waiting}
  alias Nx.Defn.Composite

  @enforce_keys [
    :name,
    :digest,
    :executable,
    :device,
    :used,
    :output,
    :output_bytes,
    :callbacks,
    :takes_captures?,
    :hides_captures?,
    :fill?
  ]
  defstruct @enforce_keys

  @type t :: %__MODULE__{
          name: String.t(),
          digest: binary,
          executable: Executable.t() | nil,
          device: {non_neg_integer, boolean},
          used: :all | [non_neg_integer],
          output: term,
          output_bytes: non_neg_integer,
          callbacks: tuple,
          takes_captures?: boolean,
          hides_captures?: boolean,
          fill?: boolean
        }

  @doc "All of it but the executable, which `complete/2` adds."
  @spec draft(String.t(), Lower.result(), Trace.t(), Options.t()) :: t
  def draft(name, lowered, trace, options) do
    kept = {lowered.output, List.to_tuple(lowered.callbacks)}
    {output, callbacks} = hidden = Captures.hide(kept, trace)

    %__MODULE__{
      name: name,
      digest: lowered.digest,
      executable: nil,
      device: Executable.device(options.client, options.device_id),
      used: if(length(lowered.used) == length(trace.parameters), do: :all, else: lowered.used),
      output: output,
      output_bytes: Composite.reduce(lowered.output, 0, &(&2 + Nx.byte_size(&1))),
      callbacks: callbacks,
      takes_captures?: trace.hidden != [],
      hides_captures?: hidden !== kept,
      fill?: options.fill
    }
  end

  @spec complete(t, Executable.t()) :: t
  def complete(draft, executable) do
    %{
      draft
      | executable: %{executable | parameters: [], results: []},
        output: shards(draft.output, executable)
    }
  end

  @doc "Whether compiling `draft` would give `compiled` again."
  @spec same?(t, t) :: boolean
  def same?(compiled, draft), do: %{compiled | executable: nil} === draft

  defp shards(output, %{partitions: 1}), do: output

  defp shards(output, %{results: typespecs}) do
    resize = fn template, [%{shape: shape} | rest] ->
      {%{Nx.devectorize(template) | shape: shape}, rest}
    end

    output |> Composite.traverse(typespecs, resize) |> elem(0)
  end

  @doc "Takes a list of functions that give tensors for each run, or for each device if it is sharded."
  @spec run(t, [Captures.t()], Options.call(), Waiting.deadline(), [[(-> Nx.Tensor.t())]]) :: list
  def run(%__MODULE__{hides_captures?: true} = compiled, captures, call, deadline, lists) do
    {output, callbacks} = Captures.restore({compiled.output, compiled.callbacks}, captures)

    restored = %{compiled | output: output, callbacks: callbacks, hides_captures?: false}
    run(restored, captures, call, deadline, lists)
  end

  def run(%__MODULE__{executable: %{ref: ref}} = compiled, captures, call, deadline, lists)
      when node(ref) != node() do
    local = %{compiled | executable: Executable.localize(compiled.executable), device: {0, true}}
    run(local, captures, call, deadline, lists)
  end

  def run(%__MODULE__{executable: %{partitions: 1}} = compiled, captures, call, deadline, lists) do
    %{executable: %{ref: ref}, device: device, fill?: fill?} = compiled

    for arguments <- lists do
      operands = operands(compiled, arguments, captures)

      results =
        with :slow <- if(call.observed?, do: :slow, else: Run.short(ref, operands, device, fill?)),
             do: compiled |> describe(call, deadline) |> Run.queued(ref, operands, device)

      Native.recycle(compiled.output_bytes)
      Tensors.from_natives(results, compiled.output)
    end
  end

  def run(%__MODULE__{executable: %{ref: ref}} = compiled, captures, call, deadline, lists) do
    shards = Enum.map(lists, &operands(compiled, &1, captures))

    for results <- compiled |> describe(call, deadline) |> Run.sharded(ref, shards),
        do: Tensors.from_natives(results, compiled.output)
  end

  defp describe(%{callbacks: callbacks} = compiled, %{hooks: hooks} = call, deadline) do
    %Run{
      client: compiled.executable.client_name,
      name: compiled.name,
      callback: if(callbacks != {}, do: &Callbacks.run(elem(callbacks, &1), &2, hooks)),
      profile: call.profile,
      fill?: compiled.fill?,
      deadline: deadline
    }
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
end
