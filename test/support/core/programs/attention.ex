defmodule EXLA.Test.Programs.Attention do
  @moduledoc false
  # Adds attention to the draft in plain ops, with the caches, shared heads and masks of real models.

  import EXLA.Test.Programs.Draft
  import EXLA.Test.Programs.Operands

  alias EXLA.Test.Programs.Draft

  @s32 {:s, 32}
  @least %{{:f, 32} => -3.0e38, {:bf, 16} => -3.0e38, {:f, 16} => -65_504.0}
  @batch {[0, 1], [0, 1]}

  @doc "Gives the results."
  @spec add() :: [Draft.value()]
  def add do
    sizes = %{
      type: one_of(f: 32, f: 32, bf: 16, f: 16),
      batch: between(1, 2),
      heads: between(1, 3),
      group: between(1, 3),
      queries: one_of([1, between(2, 8), between(9, 40), between(41, 100)]),
      depth: one_of([8, 16, 32, between(1, 40)])
    }

    one_of([&over_keys/1, &over_a_fresh_cache/1, &in_a_loop/1]).(sizes)
  end

  defp over_keys(sizes) do
    keys = sizes.queries + one_of([0, between(0, 70), between(70, 600)])
    [key, value] = for _ <- 1..2, do: repeated(rows(sizes, keys), sizes)
    [attend(query(sizes), key, value, index(keys - sizes.queries))]
  end

  # The cache is large enough for its pages to stay untouched.
  defp over_a_fresh_cache(sizes) do
    sizes = %{sizes | queries: min(sizes.queries, 12), depth: 32}
    start = one_of([0, between(0, 200)])
    start = leaf(one_of([:constant, :argument]), @s32, {}, [start])

    [key, value] =
      for _ <- 1..2 do
        new = repeated(rows(sizes, sizes.queries), sizes)
        write(zeros(new, div(4400, sizes.batch * sizes.heads)), new, start)
      end

    [attend(query(sizes), key, value, start)]
  end

  # Each round writes a position to the cache, as generation does.
  defp in_a_loop(sizes) do
    # Many rounds on tiny tensors are compiled to machine code.
    {sizes, start, rounds, spare} =
      if chance?(40),
        do: {%{sizes | queries: 1, heads: 1, depth: 4, type: {:f, 32}}, 0, 32, 0},
        else: {%{sizes | queries: 1}, between(0, 130), 3, between(0, 300)}

    query = query(sizes)
    cache = zeros(query, start + rounds + spare)
    types = for x <- [cache, cache, query], do: {x.type, x.shape}

    {body, _} =
      block([{@s32, {}} | types], fn [round, key, value, total] ->
        place = op(:add, [round, constant(@s32, start)])
        written = &write(&1, repeated(rows(sizes, 1), sizes), place)
        [key, value] = Enum.map([key, value], written)
        result = op(:transpose, [attend(query, key, value, place)], axes: [0, 2, 1, 3])
        [key, value, op(:add, [total, result])]
      end)

    [List.last(step(:while, [cache, cache, query], [times: rounds, body: body], types))]
  end

  # The operands have the axes batch, position, head and feature. The first query is at `start`.
  defp attend(query, key, value, start) do
    [query, key, value] =
      for x <- [query, key, value], do: op(:transpose, [x], axes: [0, 2, 1, 3])

    scores = op(:dot, [query, key], contract_axes: {[3], [3]}, batch_axes: @batch)
    scores = if chance?(70), do: op(:multiply, [scores, constant(key.type, 0.25)]), else: scores
    slopes = halves(key.type, {elem(key.shape, 1), 1, elem(key.shape, 2)})
    scores = masked(if(chance?(25), do: op(:add, [scores, slopes]), else: scores), start)
    last = [axes: [3], keep_axes: true]
    powers = op(:exp, [op(:subtract, [scores, op(:reduce_max, [scores], last)])])
    weights = op(:divide, [powers, op(:sum, [powers], last)])
    op(:dot, [weights, value], contract_axes: {[3], [2]}, batch_axes: @batch)
  end

  defp masked(%{type: type, shape: {batch, _, queries, keys}} = scores, start) do
    position = &op(:iota, [], shape: {queries, keys}, type: @s32, axis: &1)
    age = op(:subtract, [op(:add, [position.(0), start]), position.(1)])
    # Padding on the left hides every key from the first queries.
    padding = for _ <- 1..batch, do: one_of([0, between(0, queries), between(0, keys), keys])

    limits = [
      op(:greater_equal, [age, constant(@s32, 0)]),
      op(:less, [age, index(between(1, 150))]),
      op(:greater_equal, [position.(1), leaf(:argument, @s32, {batch, 1, 1, 1}, padding)])
    ]

    seen = limits |> some_of() |> Enum.reduce(&op(:logical_and, [&1, &2]))
    least = constant(type, if(chance?(85), do: @least[type], else: :neg_infinity))

    case weighted(bias: 5, select: 2, none: 1) do
      :bias -> op(:add, [scores, op(:select, [seen, constant(type, 0.0), least])])
      :select -> op(:select, [op(:broadcast, [seen], shape: scores.shape), scores, least])
      :none -> scores
    end
  end

  defp query(sizes), do: rows(%{sizes | heads: sizes.heads * sizes.group}, sizes.queries)
  defp rows(sizes, count), do: halves(sizes.type, {sizes.batch, count, sizes.heads, sizes.depth})

  defp repeated(x, %{group: 1}), do: x

  defp repeated(%{shape: {batch, count, heads, depth}} = x, %{group: group}) do
    copies = op(:broadcast, [x], shape: {batch, count, heads, group, depth}, axes: [0, 1, 2, 4])
    op(:reshape, [copies], shape: {batch, count, heads * group, depth})
  end

  defp zeros(x, count),
    do: op(:broadcast, [constant(x.type, 0.0)], shape: put_elem(x.shape, 1, count))

  defp write(cache, new, start),
    do: with(zero <- constant(@s32, 0), do: op(:put_slice, [cache, new, zero, start, zero, zero]))

  # Scores of these are exact in bf16, so it makes no difference that the kernel keeps them in f32.
  defp halves(type, shape),
    do: leaf(:argument, type, shape, for(_ <- 1..53, do: between(-2, 2) / 2))

  defp constant(type, number), do: leaf(:constant, type, {}, [number])
  defp index(number), do: input(@s32, {}, [number])
end
