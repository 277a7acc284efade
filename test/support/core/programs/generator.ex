defmodule EXLA.Test.Programs.Generator do
  @moduledoc false
  # Makes a program of 2 to 40 ops from a seed.

  import EXLA.Test.Programs.Draft
  import EXLA.Test.Programs.Operands

  alias EXLA.Test.Programs.{Cores, Program, Recipes}

  @ops 2..40
  @control [branch: 3, loop: 4, fold: 1]
  @counter {{:s, 32}, {}}

  @spec program(integer) :: Program.t()
  def program(seed) do
    start(seed)
    generate()
  end

  @doc "A program whose results are read by a last loop, and by nothing else."
  @spec before_a_loop(integer) :: Program.t()
  def before_a_loop(seed) do
    start(seed)
    style = random_style()
    set_style(%{style | recipes: [sort: 6, branch: 6, loop: 6] ++ style.recipes})

    {program, _} =
      block([], fn [] ->
        input(style().type, any_shape())
        grow(between(3, 20))
        read_in_a_loop(Enum.take(unused() ++ [recent()], 3), 3)
      end)

    Program.prune(program)
  end

  @doc "A program that grows a few ops around one of the `EXLA.Test.Programs.Cores`."
  @spec around(atom, integer) :: Program.t()
  def around(core, seed) do
    start(seed)
    set_style(%{random_style() | type: {:f, 32}})

    {program, _} =
      block([], fn [] ->
        results = with_large_tensors(fn -> Cores.add(core) end)
        grow(ops() + between(1, 6))
        Enum.uniq(List.wrap(results) ++ unused())
      end)

    Program.prune(program)
  end

  # Each value comes into the loop either from outside or as state that never changes.
  defp read_in_a_loop(values, times) do
    types = Enum.map(values, &{&1.type, &1.shape})
    {as_state, outside} = Enum.split(values, if(length(values) < 3, do: between(0, 1), else: 0))
    unchanged = Enum.take(types, length(as_state))

    {body, _} =
      block([@counter | unchanged ++ types], fn [round | state] ->
        {kept, state} = Enum.split(state, length(as_state))
        kept ++ Enum.zip_with(kept ++ outside, state, &op(:select, [round, &1, &2]))
      end)

    initial = for {type, shape} <- types, do: input(type, shape)
    step(:while, as_state ++ initial, [times: times, body: body], unchanged ++ types)
  end

  defp generate do
    set_style(random_style())
    limit = ops() + one_of([between(2, 6), between(2, 10), between(4, 16), between(2, 40)])

    {program, _} =
      block([], fn [] ->
        input(style().type, any_shape())
        grow(limit)
        results = Enum.uniq(unused() ++ for(value <- visible(), chance?(6), do: value))
        ending = weighted(none: 6, cropped_window: 1, read_in_a_loop: 1)
        if ending != :none, do: retry(ops() + 8, fn -> add(ending, limit) end)
        Enum.uniq(unused() ++ results)
      end)

    program = Program.prune(program)
    if Program.op_count(program) in @ops, do: program, else: generate()
  end

  # Each program leaves many recipes out, so that those that remain meet each other often.
  defp random_style do
    recipes =
      for {_family, recipes} <- Recipes.families() ++ [control: @control],
          share = one_of([10, 40, 40, 100]),
          recipe <- recipes,
          chance?(share),
          do: recipe

    %{
      recipes: [arithmetic: 2, reshape: 1] ++ recipes,
      type: any_type(),
      large?: chance?(12),
      constants: one_of([0, 20, 50, 90]),
      wild: one_of([0, 0, 30, 90])
    }
  end

  defp grow(limit) do
    if ops() < limit and retry(limit, fn -> add(weighted(style().recipes), limit) end),
      do: grow(limit)
  end

  defp add(name, limit) when name in [:branch, :loop] do
    if depth() > 3 or limit - ops() < 3, do: throw(:invalid)
    if name == :branch, do: branch(limit), else: loop(limit)
  end

  defp add(:fold, _limit), do: fold()
  defp add(:read_in_a_loop, _limit), do: read_in_a_loop([recent()], between(0, 3))
  defp add(recipe, _limit), do: Recipes.add(recipe)

  defp branch(limit) do
    condition = condition()

    {then, results} =
      block([], fn [] ->
        grow_part(limit)
        Enum.take(unused() ++ [recent()], between(1, 2))
      end)

    types = Enum.map(results, &{&1.type, &1.shape})
    {otherwise, _} = block([], fn [] -> grow_part(limit) && Enum.map(types, &result/1) end)
    step(:branch, [condition], [then: then, otherwise: otherwise], types)
  end

  defp condition do
    if chance?(50) do
      input({:u, 8}, {}, [between(0, 1)])
    else
      x = reshaped(recent(), {})
      op(one_of([:less, :greater, :not_equal]), [x, input(x.type, {})])
    end
  end

  defp loop(limit) do
    initial = for _ <- 1..between(1, 3), do: recent()
    types = Enum.map(initial, &{&1.type, &1.shape})

    {body, _} =
      block([@counter | types], fn [_round | state] ->
        grow_part(limit)

        for {old, type} <- Enum.zip(state, types) do
          if old.shape != {} and chance?(35),
            do: fitted(Recipes.update(old), type),
            else: result(type)
        end
      end)

    test = for true <- [chance?(20)], do: block([@counter | types], fn _ -> [condition()] end)
    options = [times: one_of([0, 1, 2, 3, 3, 5]), body: body]
    step(:while, initial, options ++ for({block, _} <- test, do: {:condition, block}), types)
  end

  defp grow_part(limit) do
    grow(ops() + between(0, div(max(limit - ops(), 0), 2)))
    true
  end

  # The state of a loop may also come back as it is, swapped, or from outside.
  defp result({type, shape} = wanted) do
    case {unused(), chance?(80)} do
      {[_ | _] = values, true} ->
        fitted(Enum.find(values, hd(values), &(&1.shape == shape)), wanted)

      _ ->
        fitted(like(type, shape), wanted)
    end
  end

  defp fold do
    x = recent(&(&1.shape != {} and elem(&1.type, 0) in [:s, :u, :f, :bf]))
    scalar = {x.type, {}}

    {reducer, _} =
      block([scalar, scalar], fn [element, total] ->
        constant = leaf(:constant, x.type, {}, [number(x.type, false)])
        names = [:multiply, :add, :max] ++ if(integer?(x), do: [], else: [:divide])
        scaled = op(one_of(names), [total, one_of([constant, element])])
        [op(one_of([:add, :subtract, :min]), shuffle([element, scaled]))]
      end)

    short = Enum.filter(axes(x), &(elem(x.shape, &1) <= 9))

    {name, shaped_as, options} =
      one_of([
        {:reduce, :any, axes: Enum.take(some_of(short), 2), keep_axes: chance?(30)},
        {:window_reduce, :window_sum, Recipes.window(x)}
      ])

    [{_, shape}] = infer(shaped_as, [x], options)
    initial = fitted(like(x.type, {}), scalar)
    step(name, [x, initial], options ++ [reducer: reducer], [{x.type, shape}])
  end
end
