defmodule EXLA.PlanTest do
  # What a plan is made of. Each program must also give what XLA gives on `:device`.
  use ExUnit.Case, async: true

  import EXLA.Graph, only: [op: 2, op: 3]
  import EXLA.Test.Values

  alias EXLA.{DeviceBuffer, Executable, Graph, Typespec}

  defp int(value), do: Graph.constant(value, Typespec.tensor({:s, 32}, {}))
  defp float(value), do: Graph.constant(value, Typespec.tensor({:f, 32}, {}))

  defp along(name, x),
    do: op(name, [x], axes: [tuple_size(x.typespec.shape) - 1], keep_axes: true)

  defp dot(a, b), do: op(:dot, [a, b], contract_axes: {[1], [0]})

  defp repeat(rounds, state, body) do
    arity = length(state) + 1
    more? = spread(arity, fn [i | _] -> op(:less, [i, int(rounds)]) end)
    step = spread(arity, fn [i | rest] -> [op(:add, [i, int(1)]) | body.(i, rest)] end)
    tl(Graph.while([int(0) | state], more?, step))
  end

  defp spread(2, fun), do: &fun.([&1, &2])
  defp spread(3, fun), do: &fun.([&1, &2, &3])

  # Small whole numbers, so that most results are exact in any order.
  defp numbers({shape, type}) do
    data = for i <- 1..Tuple.product(shape), into: <<>>, do: encode(rem(i * 7919, 13) - 6, type)
    DeviceBuffer.place_on_device(data, Typespec.tensor(type, shape))
  end

  defp plan(shapes, fun, options \\ []) do
    arguments =
      Enum.map(shapes, &if(is_tuple(elem(&1, 0)), do: numbers(&1), else: numbers({&1, {:f, 32}})))

    graph = Graph.build(Enum.map(arguments, & &1.typespec), fun)

    [ours, theirs] =
      for options <- [[engine: :native] ++ options, [client: :device]],
          do: Executable.compile(graph, options)

    for {a, b} <- Enum.zip(Executable.run(ours, arguments), Executable.run(theirs, arguments)) do
      assert a.typespec == b.typespec

      assert Enum.zip_reduce(
               flat(a),
               flat(b),
               true,
               &(&3 and abs(&1 - &2) <= 1.0e-5 * max(abs(&2), 1))
             )
    end

    {Executable.listing(ours), Executable.report(ours).rules}
  end

  describe "a chain" do
    test "holds elementwise ops, conversions and the broadcasts before them" do
      assert {["chain"], _} =
               plan([{{9, 50}, {:s, 8}}, {50}, {9, 1}], fn x, bias, scale ->
                 y = op(:multiply, [op(:add, [x, bias]), op(:broadcast, [scale], shape: {9, 50})])
                 op(:select, [op(:greater, [y, float(0.0)]), y, op(:tanh, [y])])
               end)
    end

    test "holds softmax, log-softmax and layer norm, for short rows and long ones" do
      for shape <- [{70, 5}, {3, 4, 100}, {2, 3000}] do
        assert {["chain with reductions"], _} =
                 plan([shape], fn x ->
                   shifted = op(:subtract, [x, along(:reduce_max, x)])
                   powers = op(:exp, [shifted])
                   total = along(:sum, powers)
                   centred = op(:subtract, [x, op(:divide, [along(:sum, x), float(64.0)])])
                   spread = op(:rsqrt, [along(:sum, op(:multiply, [centred, centred]))])
                   softmax = op(:multiply, [op(:divide, [float(1.0), total]), powers])

                   op(:add, [
                     op(:add, [softmax, op(:subtract, [shifted, op(:log, [total])])]),
                     op(:multiply, [centred, spread])
                   ])
                 end)
      end
    end

    test "ends in the reduction of a row of any length, or of more axes" do
      assert {["chain with reductions"], _} =
               plan([{2, 40_000}], &op(:sum, [op(:abs, [&1])], axes: [1]))

      assert {["chain with reductions", "reduction"], %{"rows_first" => 1}} =
               plan([{50, 64}], &op(:sum, [op(:abs, [&1])]))
    end

    test "overwrites a large value that nothing needs afterwards" do
      assert {["dot" <> _, "chain, in place"], _} =
               plan([{100, 100}], &op(:negate, [dot(&1, &1)]))
    end
  end

  test "reshapes, transposes, reversals, broadcasts and slices move nothing" do
    assert {["view", "chain"], _} =
             plan([{6, 20}, {{}, {:s, 32}}], fn x, start ->
               turned = op(:transpose, [op(:reshape, [x], shape: {6, 4, 5})], axes: [1, 0, 2])

               part =
                 op(
                   :slice,
                   [
                     op(:reverse, [turned], axes: [1]),
                     int(1),
                     op(:broadcast, [start], shape: {}),
                     int(9)
                   ],
                   lengths: [2, 3, 4]
                 )

               op(:negate, [op(:broadcast, [part], shape: {3, 2, 3, 4})])
             end)
  end

  test "ops on constants are done while planning, and a repeated op once" do
    assert {["dot" <> _, "chain"], %{"common_value" => 1}} =
             plan([{8, 8}], fn x ->
               table =
                 op(:cumulative_sum, [op(:iota, [], shape: {8, 8}, type: {:f, 32})], axis: 0)

               op(:add, [dot(x, table), dot(x, table)])
             end)
  end

  describe "a product" do
    test "reads narrow weights where they lie, in either layout" do
      for {type, name} <- [{{:s, 8}, "s8"}, {{:bf, 16}, "bf16"}, {{:s, 4}, "s4"}] do
        widen = &op(:as_type, [&1], type: {:f, 32})
        {steps, rules} = plan([{1, 32}, {{32, 32}, type}], &dot(&1, widen.(&2)))

        assert {steps, rules} ==
                 {["dot (f32 by #{name} in f32, thin, by rows)"], %{"widened_factor" => 1}}

        {steps, rules} =
          plan([{1, 32}, {{32, 32}, type}], &dot(&1, op(:transpose, [widen.(&2)], axes: [1, 0])))

        assert steps == ["dot (f32 by #{name} in f32, thin, by columns)"]
        assert %{"widened_factor" => 1, "transposed_factor" => 1} = rules
      end
    end

    test "keeps a conversion that rounds" do
      assert {["chain", "dot" <> _], rules} =
               plan(
                 [{2, 8}, {8, 8}],
                 &dot(&1, op(:as_type, [op(:multiply, [&2, float(1.37)])], type: {:s, 8}))
               )

      assert rules == %{}
    end

    test "that is transposed is made the other way round" do
      assert {["dot" <> _], %{"transposed_matmul" => 1}} =
               plan([{5, 6}, {6, 7}], &op(:transpose, [dot(&1, &2)], axes: [1, 0]))
    end
  end

  test "rows are looked up before they are converted" do
    assert {["chain", "check indices", "take", "chain"], %{"converted_table" => 1}} =
             plan([{{50, 4}, {:bf, 16}}, {{3}, {:s, 32}}], fn table, indices ->
               op(:take, [op(:as_type, [table], type: {:f, 32}), op(:abs, [indices])], axis: 0)
             end)
  end

  describe "a loop" do
    test "updates its state in place, also from a part of that state" do
      {steps, _} =
        plan([{10, 4}], fn x ->
          repeat(9, [x], fn i, [rows] ->
            row = op(:slice, [rows, i, int(0)], lengths: [1, 4])
            [op(:put_slice, [rows, row, op(:add, [i, int(1)]), int(0)])]
          end)
        end)

      assert ["  copy", "  put_slice, in place"] = Enum.filter(steps, &(&1 =~ ~r/copy|put_slice/))
    end

    test "leaves the tensor that it started from as it was" do
      plan([{10, 4}], fn x ->
        start = op(:negate, [x])
        zeros = op(:broadcast, [float(0.0)], shape: {1, 4})

        [
          start
          | repeat(5, [start], fn i, [rows] -> [op(:put_slice, [rows, zeros, i, int(0)])] end)
        ]
      end)
    end

    test "copies a transposed tensor from outside once, also for an inner loop" do
      shapes = [{80, 64}, {64, 80}]
      row = &op(:take, [&1, op(:reshape, [&2], shape: {1})], axis: 0)
      rounds = &repeat(3, [&1], fn i, [total] -> [&2.(i, total)] end)

      for read <- [fn table, _ -> table end, row], depth <- 1..2 do
        {steps, _} =
          plan(shapes, fn table, start ->
            inner =
              &rounds.(&1, fn i, total -> op(:add, [total, read.(op(:transpose, [table]), i)]) end)

            if depth == 1,
              do: inner.(start),
              else: rounds.(start, fn _, total -> hd(inner.(total)) end)
          end)

        assert Enum.filter(steps, &(&1 =~ "copy")) == ["copy"]
      end
    end

    test "copies a constant that is too large to fold once, as a program with no loop does" do
      data = for i <- 1..90_000, into: <<>>, do: <<rem(i, 7)::float-32-native>>

      table = fn ->
        op(:transpose, [Graph.constant(data, Typespec.tensor({:f, 32}, {300, 300}))])
      end

      once = &[op(:add, [&1, table.()])]

      for program <- [once, &repeat(3, [&1], fn _, [total] -> once.(total) end)] do
        {steps, _} = plan([{300, 300}], program)
        assert Enum.filter(steps, &(&1 =~ "copy")) == ["copy"]
      end
    end

    test "does once what is the same in every round, unless that widens a weight" do
      {steps, rules} =
        plan([{200, 200}, {{200, 200}, {:s, 8}}], fn x, weights ->
          [y, _] =
            repeat(3, [x, weights], fn _, [y, weights] ->
              sorted = op(:sort, [weights], axis: 0)

              [
                op(:add, [
                  y,
                  op(:cumulative_max, [op(:as_type, [sorted], type: {:f, 32})], axis: 1)
                ]),
                weights
              ]
            end)

          y
        end)

      assert %{"unchanged_state" => 1, "loop_invariant" => _} = rules
      assert ["sort", "while" | inside] = steps
      assert "  cumulative op" in inside
    end
  end

  test "a reducer of elementwise ops runs on all results at once, and any other on each" do
    step = &op(:add, [op(:multiply, [&2, float(0.5)]), &1])
    branching = &hd(Graph.branch(op(:less, [&1, &2]), fn -> step.(&1, &2) end, fn -> &2 end))

    assert {["fold", "  chain"], _} =
             plan([{7, 9}], &Graph.reduce(&1, float(1.0), [axes: [0]], step))

    assert {["fold", "  chain", "  if" | _], _} =
             plan([{7, 9}], &Graph.reduce(&1, float(1.0), [axes: [0]], branching))
  end

  describe "attention" do
    defp batched(a, b, axes),
      do: op(:dot, [a, b], contract_axes: axes, batch_axes: {[0, 1], [0, 1]})

    defp softmax(x) do
      powers = op(:exp, [op(:subtract, [x, along(:reduce_max, x)])])
      op(:divide, [powers, along(:sum, powers)])
    end

    defp weights(query, key, mask) do
      scores = op(:multiply, [batched(query, key, {[3], [3]}), float(0.015625)])
      softmax(op(:select, [op(:greater, [mask, float(-4.0)]), scores, float(-1.0e9)]))
    end

    # There must be two blocks for each thread.
    defp blocks, do: 2 * System.schedulers()

    test "is one kernel at every size, and its result needs no copy for the next layer" do
      for {queries, keys, kind} <- [
            {1, 1, "few"},
            {1, 1000, "few"},
            {9, 9, "many"},
            {197, 900, "many"}
          ] do
        shapes = [{2, queries, 2, 4}, {2, keys, 2, 4}, {2, 1, 1, keys}]
        heads = &op(:transpose, [&1], axes: [0, 2, 1, 3])

        {steps, _rules} =
          plan(shapes, fn query, key, mask ->
            heads.(query)
            |> weights(heads.(key), mask)
            |> batched(heads.(key), {[3], [2]})
            |> heads.()
          end)

        assert steps == ["chain", "attention (f32, #{kind} queries)"]
      end
    end

    test "without that kernel is still one step, with heads that are views and a mask that is broadcast" do
      for {queries, keys} <- [{200, 260}, {197, 300}, {64, 500}] do
        shapes = [{blocks(), queries, 2, 4}, {blocks(), keys, 2, 4}, {blocks(), 1, 1, keys}]
        heads = &op(:transpose, [&1], axes: [0, 2, 1, 3])

        {steps, rules} =
          plan(
            shapes,
            fn query, key, mask ->
              heads.(query) |> weights(heads.(key), mask) |> batched(heads.(key), {[3], [2]})
            end,
            without_rules: [:tiled_attention]
          )

        # Few queries on many keys may be reading a cache, so there is a step for each prefix of it.
        {before, cases} =
          if keys == 500,
            do: {["chain with reductions", "chain with reductions", "switch"], 2},
            else: {["chain"], 1}

        assert {^before, attentions} = Enum.split(steps, -cases)

        for step <- attentions do
          assert ["in blocks: dot" <> _, "chain with reductions", "dot" <> _] =
                   String.split(String.trim(step), "; ")
        end

        assert rules["attention"] == cases
      end
    end

    test "is left as it is when its weights are a result too" do
      shapes = [{blocks(), 2, 200, 4}, {blocks(), 2, 260, 4}, {blocks(), 1, 1, 260}]

      {_steps, rules} =
        plan(shapes, fn query, key, mask ->
          weights = weights(query, key, mask)
          [weights, batched(weights, key, {[3], [2]})]
        end)

      refute is_map_key(rules, "attention")
    end
  end

  test "a gather from a broadcast tensor does not fill the broadcast in" do
    assert {["chain", "gather"], _} =
             plan([{40}, {{9, 2}, {:s, 32}}], fn x, indices ->
               indices = op(:clip, [indices, int(0), int(4)])
               op(:gather, [op(:broadcast, [x], shape: {5, 40}), indices], axes: [0, 1])
             end)
  end

  describe "the engine" do
    defp report(shape, fun, options \\ [engine: :auto]) do
      [Typespec.tensor({:f, 32}, shape)]
      |> Graph.build(fun)
      |> Executable.compile(options)
      |> Executable.report()
    end

    defp looping(rounds, fun), do: &repeat(rounds, [&1], fn _, [x] -> [fun.(x)] end)

    test "is a plan by default, which compiles a long loop of small ops" do
      sine = &op(:sin, [&1])

      assert %{engine: :native, rules: %{"compiled_loop" => 1}} =
               report({}, looping(10_000, sine))

      for {shape, rounds} <- [{{}, 5}, {{2048}, 10_000}] do
        assert %{engine: :native, rules: rules} = report(shape, looping(rounds, sine))
        refute is_map_key(rules, "compiled_loop")
      end
    end

    @tag :xla
    test "is the one asked for, where there is a choice" do
      for engine <- [:native, :xla] do
        assert %{engine: ^engine, reason: "it was asked for"} =
                 report({}, looping(10_000, &op(:sin, [&1])), engine: engine)
      end

      assert %{engine: :xla, reason: "it is not for the host"} =
               report({}, & &1, engine: :native, client: :device)

      assert_raise ArgumentError, ~r/:engine to be :auto, :native or :xla/, fn ->
        report({}, & &1, engine: :gpu)
      end
    end
  end
end
