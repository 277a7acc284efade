defmodule EXLA.EpilogueTest do
  # A product absorbs the arithmetic after it. The result must be that of the same steps one by one.
  use EXLA.Test.NxCase, async: true

  import EXLA.Test.Helpers, only: [seed: 1, rounds: 2]

  defp numbers(shape, phase),
    do: shape |> Nx.iota() |> Nx.multiply(0.37) |> Nx.add(phase) |> Nx.sin()

  # Gives the number of products that have an epilogue.
  defp check(fun, arguments) do
    run = &EXLA.jit_apply(fun, arguments, [client: :host, engine: :native, cache: false] ++ &1)
    values = &for(x <- Nx.Defn.Composite.flatten_list([&1]), do: Nx.to_flat_list(x))
    expected = values.(run.(without_rules: [:epilogue]))
    [%{rules: rules}] = compilations(fn -> assert values.(run.([])) === expected end)
    rules["epilogue"] || 0
  end

  test "a dense layer takes its bias, a residual and a ReLU" do
    layer = fn x, w, b -> x |> Nx.dot(w) |> Nx.add(b) |> Nx.add(x) |> Nx.max(0) end

    assert check(layer, [numbers({3, 41, 500}, 0), numbers({500, 500}, 1), numbers({500}, 2)]) ==
             1
  end

  test "so does one whose weights are streamed, or stored by columns" do
    arguments = [numbers({70, 300}, 0), numbers({300, 300}, 1), numbers({300}, 2)]

    for {axis, kernel} <- [{0, "streamed, and 3 ops"}, {1, "transposed, and 3 ops"}] do
      layer = &(&1 |> Nx.dot([1], &2, [axis]) |> Nx.add(&3) |> Nx.add(&1) |> Nx.max(0))
      assert check(layer, arguments) == 1
      assert hd(EXLA.profile(layer, arguments, engine: :native).steps).name =~ kernel
    end
  end

  test "a convolution takes a batch norm, in either layout" do
    last = [input_permutation: [0, 3, 1, 2], output_permutation: [0, 3, 1, 2]]

    for {image, channels, options} <- [
          {{2, 3, 15, 15}, {20, 1, 1}, []},
          {{2, 15, 15, 3}, {20}, last}
        ] do
      block = fn x, kernel, mean, variance ->
        scale = Nx.rsqrt(Nx.add(variance, 2))
        features = Nx.conv(x, kernel, [padding: :same] ++ options)
        features |> Nx.subtract(mean) |> Nx.multiply(scale) |> Nx.max(0) |> Nx.min(6)
      end

      shapes = [image, {20, 3, 3, 3}, channels, channels]
      assert check(block, Enum.with_index(shapes, &numbers/2)) == 1
    end
  end

  test "so does Winograd's convolution, and the direct one that an infinity falls back on" do
    last = [input_permutation: [0, 3, 1, 2], output_permutation: [0, 3, 1, 2], padding: :same]
    block = &(&1 |> Nx.conv(&2, last) |> Nx.add(&3) |> Nx.add(&1) |> Nx.max(0))
    [x | others] = Enum.with_index([{2, 9, 11, 80}, {80, 80, 3, 3}, {80}], &numbers/2)

    for x <- [x, Nx.indexed_put(x, t([1, 4, 4, 7]), t(:infinity))] do
      assert check(block, [x | others]) == 1
      [%{name: name}] = EXLA.profile(block, [x | others], engine: :native).steps
      assert name == "conv (Winograd, and 3 ops)"
    end
  end

  test "of two products that are added, one takes the other" do
    both = fn x, w, v -> Nx.add(Nx.multiply(Nx.dot(x, w), 2), Nx.subtract(Nx.dot(x, v), 1)) end
    assert check(both, Enum.with_index([{70, 9}, {9, 70}, {9, 70}], &numbers/2)) == 2
  end

  test "a product that is needed as it is keeps no epilogue" do
    twice = fn x, w -> x |> Nx.dot(w) |> then(&{&1, Nx.add(&1, 1)}) end
    assert check(twice, [numbers({70, 9}, 0), numbers({9, 70}, 1)]) == 0
  end

  test "any ops, on operands of any shape and with values that are not finite" do
    seed(:epilogue)

    fired =
      for _ <- 1..rounds(40, 1000) do
        {b, m, n} = {Enum.random([2, 5]), Enum.random([24, 37]), Enum.random([90, 128, 333])}
        shapes = [{}, {n}, {m, 1}, {b, 1, 1}, {m, n}, {b, 1, n}, {b, m, 1}, {b, m, n}]
        odd = t([0.0, -0.0, :nan, :infinity])
        x = Nx.put_slice(numbers({b, m, 7}, 0), [0, 0, 0], Nx.reshape(odd, {1, 4, 1}))
        operands = for phase <- 1..4, do: numbers(Enum.random(shapes), phase)

        steps =
          for index <- 0..3 do
            op = Enum.random(~w(add subtract multiply divide max min)a)
            {op, Enum.random([:left, :right]), Enum.random([{:operand, index}, 0.0, 0.5, 3])}
          end

        program = fn x, w, operands ->
          Enum.reduce(steps, Nx.dot(x, w), fn {op, side, other}, y ->
            other = with {:operand, index} <- other, do: elem(operands, index)
            apply(Nx, op, if(side == :left, do: [y, other], else: [other, y]))
          end)
        end

        check(program, [x, numbers({7, n}, 5), List.to_tuple(operands)])
      end

    assert 1 in fired
  end
end
