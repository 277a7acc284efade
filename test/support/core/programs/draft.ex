defmodule EXLA.Test.Programs.Draft do
  @moduledoc false
  # The program that this process is generating, and the random choices that go into it. All choices
  # come from `:rand.uniform/1`, whose sequence is the same on every machine and release.

  alias EXLA.{Native, NIF, Op}

  @type value :: %{id: non_neg_integer, type: EXLA.Typespec.type(), shape: tuple}

  # The most elements that a step may have, so that thousands of programs stay quick.
  @largest 40_000

  def start(seed) do
    :rand.seed(:exsss, {seed, 0, 0})

    put(%{
      next: 0,
      ops: 0,
      depth: 0,
      steps: [],
      visible: [],
      unused: [],
      style: nil,
      largest: @largest
    })
  end

  defp get, do: Process.get(__MODULE__)
  defp put(draft), do: Process.put(__MODULE__, draft)

  def style, do: get().style
  def set_style(style), do: put(%{get() | style: style})
  def ops, do: get().ops
  def depth, do: get().depth

  @doc "The computed values and tensors in scope, the latest first."
  def visible, do: get().visible

  @doc "The results of this block's ops that nothing has read."
  def unused, do: get().unused

  def between(low, high), do: low + :rand.uniform(high - low + 1) - 1
  def one_of(list), do: Enum.at(list, between(0, length(list) - 1))
  def chance?(percent), do: between(1, 100) <= percent
  def shuffle(list), do: Enum.sort_by(list, fn _ -> between(0, 1_000_000) end)
  def some_of(list), do: list |> shuffle() |> Enum.take(between(1, max(length(list), 1)))
  def weighted(pairs), do: one_of(for {item, weight} <- pairs, _ <- 1..weight//1, do: item)

  @doc "Adds an op, and gives its first result. Throws `:invalid` if the operands do not suit it."
  def op(name, operands, options \\ []),
    do: hd(step(name, operands, options, infer(name, operands, options)))

  def infer(name, operands, options) do
    op = Op.new(name, Enum.map(operands, & &1.shape), options)

    case NIF.infer(op, Enum.map(operands, &{&1.type, &1.shape}), options[:type]) do
      {:error, _, _} -> throw(:invalid)
      inferred -> Native.unwrap!(inferred)
    end
  end

  @doc "Adds a step with results of the given `{type, shape}`."
  def step(name, operands, options, types) do
    for {_, shape} <- types,
        Tuple.product(shape) > get().largest or tuple_size(shape) > 5,
        do: throw(:invalid)

    values = define(name, operands, options, types)
    %{ops: ops, visible: visible, unused: unused} = draft = get()

    put(%{
      draft
      | ops: ops + 1,
        visible: values ++ visible,
        unused: values ++ (unused -- operands)
    })

    values
  end

  @doc "Lets the steps that `fun` adds have any size."
  @spec with_large_tensors((-> result)) :: result when result: var
  def with_large_tensors(fun) do
    put(%{get() | largest: :infinity})
    tap(fun.(), fn _ -> put(%{get() | largest: @largest}) end)
  end

  @doc "Adds an `:argument` or a `:constant`."
  def leaf(kind, type, shape, values) do
    [value] = define(kind, [], [type: type, shape: shape, values: values], [{type, shape}])
    if shape != {}, do: put(%{get() | visible: List.insert_at(visible(), 1, value)})
    value
  end

  defp define(name, operands, options, types) do
    values = fresh(types)
    put(%{get() | steps: [{ids(values), name, ids(operands), options} | get().steps]})
    values
  end

  defp fresh(types) do
    %{next: next} = draft = get()
    put(%{draft | next: next + length(types)})

    for {{type, shape}, id} <- Enum.with_index(types, next),
        do: %{id: id, type: type, shape: shape}
  end

  defp ids(values), do: Enum.map(values, & &1.id)

  @doc "Gives the block that `fun` makes of parameters of the given types, and its results."
  def block(types, fun) do
    parameters = fresh(types)
    outer = get()
    visible = Enum.reverse(parameters, outer.visible)
    put(%{outer | steps: [], unused: [], visible: visible, depth: outer.depth + 1})
    results = fun.(parameters)
    inner = get()
    put(%{outer | next: inner.next, ops: inner.ops})

    {%{parameters: ids(parameters), steps: Enum.reverse(inner.steps), results: ids(results)},
     results}
  end

  @doc "Runs `fun` until it is valid and leaves at most `limit` ops, and undoes the other attempts."
  def retry(limit, fun, attempts \\ 20) do
    before = get()

    try do
      fun.()
      ops() <= limit || throw(:invalid)
    catch
      :invalid ->
        put(before)
        attempts > 1 and retry(limit, fun, attempts - 1)
    end
  end
end
