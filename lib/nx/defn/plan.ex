defmodule EXLA.Defn.Plan do
  @moduledoc false
  # What the lowering of one function must know about the whole of it beforehand.
  #
  # Effects happen in the order in which they were written, which is that of their ids.
  #
  # To differentiate a factorization, Nx expands the block's default a second time and uses those
  # factors, while the rest of the program uses ours. The two may differ in sign, which would make
  # the gradient wrong. So any copy of the default is found by its structure and replaced.

  alias Nx.Defn.{Composite, Expr, Tree}
  alias Nx.Tensor

  @type substitutes :: %{reference => {block :: Tensor.t(), result :: non_neg_integer}}

  @effects [:io_call, :hook, :runtime_call, :cond, :while, :block]

  @doc "Whether a block has several valid answers."
  @spec ambiguous?(struct) :: boolean
  def ambiguous?(%module{}) do
    module in [
      Nx.Block.LinAlg.QR,
      Nx.Block.LinAlg.Eigh,
      Nx.Block.LinAlg.SVD,
      Nx.Block.LinAlg.LU
    ]
  end

  @doc "Returns the nodes to lower first, in order, and the nodes to replace."
  @spec for_scope(term, EXLA.Client.t()) :: {[Tensor.t()], substitutes}
  def for_scope(result, client) do
    nodes = result |> Composite.reduce(%{}, &collect/2) |> Map.values()
    ordered = nodes |> Enum.filter(&(&1.data.op in @effects)) |> Enum.sort_by(& &1.data.id)

    blocks =
      for %{data: %{op: :block, args: [block | _]}} = node <- ordered,
          client.platform == :host and ambiguous?(block),
          do: node

    {ordered, if(blocks == [], do: %{}, else: substitutes(nodes, blocks))}
  end

  defp collect(%Tensor{data: %Expr{id: id}} = node, seen) when not is_map_key(seen, id) do
    {_, seen} = Tree.apply_args(node, :scope, Map.put(seen, id, node), &{&1, collect(&1, &2)})

    case node.data do
      %{op: :hook, args: [_, {:token_hook, observed, _} | _]} ->
        Composite.reduce(observed, seen, &collect/2)

      _ ->
        seen
    end
  end

  defp collect(_other, seen), do: seen

  defp substitutes(nodes, blocks) do
    {numbers, state} = Enum.map_reduce(nodes, %{table: %{}, memo: %{}, arguments: nil}, &number/2)

    {factors, _state} = Enum.flat_map_reduce(blocks, state, &factors/2)

    # A factor that does not depend on the matrix could be any constant in the program.
    factors = Map.new(factors)

    for {node, number} <- Enum.zip(nodes, numbers),
        node.data.context != nil,
        node.data.op != :parameter,
        factor = factors[number],
        into: %{} do
      {node.data.id, factor}
    end
  end

  defp factors(%{data: %{args: [_, arguments, default, _]}} = block, state) do
    {arguments, state} = Enum.map_reduce(arguments, state, &number/2)
    {results, state} = inside(Composite.flatten_list([default]), List.to_tuple(arguments), state)
    {Enum.with_index(results, &{&1, {block, &2}}), state}
  end

  # Nodes get the same number if they compute the same thing in the same way.
  defp number(%Tensor{data: %Expr{id: id}} = node, state) do
    case state.memo do
      %{^id => number} ->
        {number, state}

      %{} ->
        {number, state} = fresh_number(node, state)
        {number, %{state | memo: Map.put(state.memo, id, number)}}
    end
  end

  defp number(other, state), do: intern(other, state)

  defp fresh_number(%{data: %{op: :parameter, args: [position]}}, %{arguments: arguments} = state)
       when arguments != nil do
    {elem(arguments, position), state}
  end

  defp fresh_number(%{data: %{op: :metadata, args: [%Tensor{} = inner, _]}}, state),
    do: number(inner, state)

  defp fresh_number(
         %{data: %{op: :elem, args: [%{data: %{op: :metadata, args: [inner, _]}}, index]}},
         state
       ) do
    number(elem(inner, index), state)
  end

  defp fresh_number(%{data: %{op: op, args: args}} = node, state) do
    {parts, state} = parts(op, args, state)
    intern({op, EXLA.Tensors.native_type(node), parts}, state)
  end

  defp parts(:while, [initial, _arguments, condition, body], state) do
    {initial, state} = parts(initial, state)
    {inner, state} = inside(Composite.flatten_list([condition, body]), nil, state)
    {{initial, inner}, state}
  end

  defp parts(:fun, [_arguments, body, _name], state),
    do: inside(Composite.flatten_list([body]), nil, state)

  defp parts(:metadata, [inner, _metadata], state), do: parts(inner, state)

  defp parts(:block, [block, arguments, _default, fun], state) do
    {arguments, state} = parts(arguments, state)
    {{block, arguments, fun}, state}
  end

  defp parts(_op, args, state), do: parts(args, state)

  defp parts(%Tensor{data: %Expr{}} = node, state), do: number(node, state)
  defp parts(list, state) when is_list(list), do: Enum.map_reduce(list, state, &parts/2)
  defp parts(tuple, state) when is_tuple(tuple), do: parts(Tuple.to_list(tuple), state)
  # A container of expressions has none that matter here, and is unlike anything else.
  defp parts(map, state)
       when is_map(map) and not is_struct(map, Tensor) and not is_struct(map, Complex),
       do: {make_ref(), state}

  defp parts(other, state), do: {{other}, state}

  defp inside(results, arguments, outer) do
    {numbers, state} =
      Enum.map_reduce(results, %{outer | memo: %{}, arguments: arguments}, &number/2)

    {numbers, %{outer | table: state.table}}
  end

  defp intern(structure, %{table: table} = state) do
    case table do
      %{^structure => number} -> {number, state}
      %{} -> {map_size(table), %{state | table: Map.put(table, structure, map_size(table))}}
    end
  end
end
