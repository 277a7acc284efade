defmodule EXLA.ShortcutsTest do
  # On the host, XLA's code has our kernels do products, softmax and long reductions, and a plan has
  # them do everything. On `:device` it is all XLA's, which is the reference.
  use EXLA.Test.NxCase, async: true

  import Nx.Defn

  @moduletag :xla

  alias EXLA.{DeviceBuffer, Executable, Graph, Typespec}

  # Small whole numbers, so that every sum is exact in any order.
  defp numbers(shape, type \\ :f32) do
    Nx.iota(shape) |> Nx.multiply(7919) |> Nx.remainder(13) |> Nx.subtract(6) |> Nx.as_type(type)
  end

  # Gives the results of the host's two engines and the reference, and checks which rules fired.
  defp on_each_engine(fun, arguments, rules) do
    for options <- [[engine: :xla], [engine: :native], [client: :device]] do
      run = fn ->
        send(self(), {:result, EXLA.jit_apply(fun, arguments, [cache: false] ++ options)})
      end

      [event] = compilations(run)

      if options == [engine: :xla] do
        for {rule, fires?} <- rules,
            do: assert({rule, is_map_key(event.rules, "#{rule}")} == {rule, fires?})
      end

      assert_received {:result, result}
      result
    end
  end

  defp assert_same(fun, arguments, rules \\ []) do
    [on_xla, planned, theirs] =
      for result <- on_each_engine(fun, arguments, rules) do
        for x <- Nx.Defn.Composite.flatten_list([result]),
            do: {x.type, x.shape, Nx.to_flat_list(x)}
      end

    assert on_xla == theirs
    assert planned == theirs
  end

  test "long reductions, over any axes and with values that are not finite" do
    for type <- [:f32, :f64, :bf16],
        x = numbers({5, 70, 41}, type),
        x <- [x, Nx.put_slice(x, [1, 2, 3], t([[[:nan]], [[:infinity]]], type: type))] do
      assert_same(
        fn x ->
          List.to_tuple(
            for op <- [:sum, :reduce_max, :reduce_min],
                axes <- [[2], [1], [2, 1], [0, 1], [0, 2], [0, 1, 2]] do
              apply(Nx, op, [x, [axes: axes, keep_axes: axes == [1]]])
            end
          )
        end,
        [x],
        kernel_for_reduction: true
      )
    end
  end

  test "products: tiled, batched, of transposes, and transposed" do
    for type <- [:f32, :f64] do
      assert_same(
        fn a, b, c ->
          shared = Nx.dot(a, [1], a, [1])

          {Nx.dot(a, b), Nx.dot(Nx.transpose(b), Nx.transpose(a)),
           Nx.transpose(Nx.dot(b, [0], a, [1])), Nx.add(shared, Nx.transpose(shared)),
           Nx.dot(c, [1], [0], c, [2], [0]), Nx.dot(c, [1, 2], c, [2, 1]),
           Nx.transpose(Nx.dot(a[0..2], b))}
        end,
        [numbers({333, 257}, type), numbers({257, 211}, type), numbers({17, 20, 20}, type)],
        kernel_for_matmul: true,
        transposed_factor: true,
        transposed_matmul: true
      )
    end
  end

  test "a transposed product is the transpose of the product" do
    [a, b] = [numbers({3, 4}), numbers({4, 5})]

    assert_close(
      EXLA.jit_apply(&Nx.transpose(Nx.dot(&1, &2)), [a, b]),
      Nx.transpose(Nx.dot(a, b))
    )
  end

  describe "softmax" do
    defp powers(x, axis \\ -1), do: Nx.exp(Nx.subtract(x, along(:reduce_max, x, axis)))
    defp along(op, x, axis \\ -1), do: apply(Nx, op, [x, [axes: [axis], keep_axes: true]])

    defp assert_near(fun, x, rules) do
      [theirs | all_ours] =
        fun
        |> on_each_engine([x], rules)
        |> Enum.reverse()
        |> Enum.map(&Nx.backend_copy(&1, EXLA.Backend))

      for ours <- all_ours do
        assert Nx.to_number(Nx.all_close(ours, theirs, rtol: 4.0e-6, atol: 0, equal_nan: true)) ==
                 1
      end
    end

    test "in each way of writing it, for any row length, and with values that are not finite" do
      odd = t([:nan, :infinity, :neg_infinity, -3.0e38, 3.0e38])

      for shape <- [{7, 100, 41}, {300, 1000}, {7, 8191}],
          finish <- [
            &Nx.divide(&1, along(:sum, &1)),
            &Nx.multiply(Nx.divide(1, along(:sum, &1)), &1),
            &Nx.multiply(&1, Nx.divide(1.0, along(:sum, &1)))
          ] do
        length = elem(shape, tuple_size(shape) - 1)
        places = t(for row <- 0..4, do: [row * length + 9 * row])

        x =
          numbers({Nx.size(shape)})
          |> Nx.indexed_put(places, odd)
          |> Nx.put_slice([5 * length], Nx.broadcast(t(:neg_infinity), {length}))

        assert_near(&finish.(powers(&1)), Nx.reshape(x, shape),
          softmax: true,
          kernel_for_fused_op: true
        )
      end
    end

    test "is not confused with what is nearly one" do
      for fun <- [
            &Nx.divide(powers(&1, 0), along(:sum, powers(&1, 0), 0)),
            &then(powers(&1), fn e -> Nx.divide(e, along(:sum, e, 0)) end),
            &then(powers(&1), fn e -> Nx.divide(e, Nx.sum(e, axes: [-1])) end),
            &then(powers(&1), fn e -> Nx.divide(e, along(:reduce_max, e)) end),
            &then(powers(&1), fn e -> Nx.multiply(e, Nx.divide(257, along(:sum, e))) end),
            &then(Nx.exp(Nx.subtract(along(:reduce_max, &1), &1)), fn e ->
              Nx.divide(e, along(:sum, e))
            end)
          ],
          do: assert_near(fun, Nx.sin(Nx.iota({70, 70})), softmax: false)
    end
  end

  defn iterate(x) do
    while {x, i = 0}, i < 3 do
      y =
        if rem(i, 2) == 0,
          do: Nx.dot(x, x),
          else: x - Nx.reduce_max(x, axes: [1], keep_axes: true)

      {Nx.remainder(y, 5), i + 1}
    end
  end

  test "kernels inside loops and branches",
    do:
      assert_same(&iterate/1, [numbers({80, 80})],
        kernel_for_matmul: true,
        kernel_for_reduction: true
      )

  test "a small program returns arguments, constants and repeated values" do
    fun = fn x, index ->
      y = x |> Nx.multiply(t([1, 2, 3], backend: Nx.BinaryBackend)) |> Nx.add(0.5)
      {x, y, y, 7, Nx.broadcast(2, {2}), Nx.take(y, index), Nx.as_type(Nx.argmax(y), :u8)}
    end

    assert_same(fun, [t([4, 6, 5]), t([1, 2])])
  end

  test "a small program's result is its own, whatever becomes of a slot that it returns" do
    slot = EXLA.Shared.slot(Nx.template({}, :s32))
    before = EXLA.jit_apply(& &1, [slot])
    EXLA.Shared.write(slot, 5)
    assert_values(before, 0)
  end

  test "the text and the dump of a program have no kernel in them" do
    square = Typespec.tensor({:f, 32}, {64, 64})
    graph = Graph.build([square], &Graph.op(:sum, [Graph.op(:dot, [&1, &1])]))
    refute Graph.to_stablehlo(graph) =~ "custom_call"

    dump = graph |> Executable.compile() |> Executable.dump()
    ones = DeviceBuffer.place_on_device(:binary.copy(<<1.0::32-float-native>>, 4096), square)

    for client <- [:host, :device] do
      [sum] = dump |> Executable.load(client: client) |> Executable.run([ones])
      assert DeviceBuffer.read(sum) == <<262_144.0::32-float-native>>
    end
  end
end
