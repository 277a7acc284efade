defmodule EXLA.AttentionTest do
  # A plan runs attention as one kernel, and what is only like it in blocks. Each form must give what
  # its three steps give one by one.
  use EXLA.Test.NxCase, async: true

  import Nx.Defn

  # There must be two blocks for each thread.
  @batch 2 * System.schedulers()

  defp numbers(shape, type, phase),
    do: shape |> Nx.iota() |> Nx.multiply(0.37) |> Nx.add(phase) |> Nx.sin() |> Nx.as_type(type)

  defp softmax(x) do
    powers = Nx.exp(Nx.subtract(x, Nx.reduce_max(x, axes: [-1], keep_axes: true)))
    Nx.divide(powers, Nx.sum(powers, axes: [-1], keep_axes: true))
  end

  deftransformp attend(query, key, value, weigh \\ &softmax/1) do
    batch = Enum.to_list(0..(Nx.rank(query) - 3))
    scores = Nx.dot(query, [-1], batch, key, [-1], batch)
    Nx.dot(weigh.(scores), [-1], batch, value, [-2], batch)
  end

  defp check(type, fun, tolerance \\ 1.0e-5, rule \\ "tiled_attention") do
    shapes = [{@batch, 2, 200, 8}, {@batch, 2, 300, 8}, {@batch, 2, 300, 8}]
    arguments = Enum.with_index(shapes, &numbers(&1, type, &2)) ++ [t(7)]
    run = &EXLA.jit_apply(fun, arguments, [client: :host, engine: :native, cache: false] ++ &1)
    expected = run.(without_rules: [:attention, :tiled_attention])

    for {rule, without} <- Enum.uniq([{rule, []}, {"attention", [:tiled_attention]}]) do
      assert [%{rules: %{^rule => 1}}] =
               compilations(fn ->
                 result = run.(without_rules: without)
                 close = Nx.all_close(result, expected, atol: tolerance, rtol: tolerance)
                 assert Nx.to_number(close) == 1
               end)
    end
  end

  defn attend_repeatedly(query, key, value, rounds) do
    {query, _} =
      while {query, {key, value, rounds}}, rounds > 0 do
        {attend(query, key, value), {key, value, rounds - 1}}
      end

    query
  end

  test "in a loop that is compiled to machine code" do
    for shape <- [{1, 2, 2, 4}, {2, 3, 5, 8}] do
      [query, key, value] = for phase <- 0..2, do: numbers(shape, :f32, phase)

      assert [%{rules: %{"tiled_attention" => 1, "compiled_loop" => 1}}] =
               compilations(fn ->
                 result =
                   EXLA.jit_apply(&attend_repeatedly/4, [query, key, value, 2],
                     client: :host,
                     engine: :native,
                     cache: false
                   )

                 assert_close(result, attend(attend(query, key, value), key, value))
               end)
    end
  end

  test "in each float type" do
    plain = fn q, k, v, _ -> attend(q, k, v) end
    for {type, bound} <- [f32: 1.0e-5, bf16: 1.0e-2, f16: 2.0e-3], do: check(type, plain, bound)
    check(:f64, plain, 1.0e-12, "attention")
  end

  test "with a causal mask, a bias for each head and a scale for each query" do
    scaled = fn q, k, v, offset ->
      allowed = Nx.less_equal(Nx.iota({1, 300}), Nx.add(Nx.iota({200, 1}), offset))
      {bias, scale} = {Nx.new_axis(k[0][[.., .., 0]], 1), q[[.., .., .., 0..0]]}
      weigh = &(&1 |> Nx.multiply(scale) |> Nx.add(bias))
      attend(q, k, v, &softmax(Nx.add(weigh.(&1), Nx.select(allowed, 0.0, -1.0e9))))
    end

    check(:f32, scaled, 1.0e-5, "attention")
  end

  test "with keys and values that are a moving window on a cache" do
    check(:f32, fn q, k, v, start ->
      window = &Nx.slice_along_axis(&1, start, 280, axis: 2)
      attend(q, window.(k), window.(v))
    end)
  end

  test "with heads that share their keys" do
    check(:f32, fn q, k, v, _ ->
      shared = &Nx.broadcast(&1[[.., 1..1]], Nx.shape(&1))
      attend(q, shared.(k), shared.(v))
    end)
  end

  test "with one batch axis, and weights that are no softmax" do
    check(
      :f32,
      fn q, k, v, _ ->
        [q, k, v] = Enum.map([q, k, v], &Nx.flatten(&1, axes: [0, 1]))
        attend(q, Nx.reverse(k, axes: [1]), v, &Nx.sigmoid/1)
      end,
      1.0e-4,
      "attention"
    )
  end

  test "a mask that is too weak to hide a score rounds it as separate ops do" do
    for {type, fill} <- [bf16: -1.0e4, f16: -65_504.0, f32: -1.0e30] do
      masked =
        &softmax(Nx.add(&1, Nx.select(Nx.less(Nx.iota({200, 1}), &2), t(fill, type: type), 0)))

      check(type, fn q, k, v, rows -> attend(q, k, v, &masked.(&1, rows)) end, 1.0e-2)
    end
  end

  test "a query with every key masked averages a fresh cache without reading its zeros" do
    [query, key, value] = for phase <- 0..2, do: numbers({1, 12, 2, 16}, :f32, phase)
    heads = &Nx.transpose(&1, axes: [0, 2, 1, 3])

    prompt = fn query, key, value, padding, start ->
      cached = &heads.(Nx.put_slice(Nx.broadcast(0.0, {1, 4000, 2, 16}), [0, start, 0, 0], &1))
      places = Nx.subtract(Nx.iota({1, 4000}), start)
      seen = Nx.logical_and(Nx.less_equal(places, Nx.iota({12, 1})), Nx.greater(places, padding))
      bias = Nx.select(seen, 0.0, Nx.Constants.min_finite(:f32))
      attend(heads.(query), cached.(key), cached.(value), &softmax(Nx.add(&1, bias)))
    end

    expected = prompt.(query, key, value, 2, 70)

    for {fun, start, name} <- [
          {&prompt.(&1, &2, &3, &4, 70), [], "attention (f32, many queries, 82 values)"},
          {prompt, [70], "attention (f32, many queries)"}
        ] do
      profile = EXLA.profile(fun, [query, key, value, 2 | start], engine: :native)
      assert name in Enum.map(profile.steps, & &1.name)
      assert Nx.to_number(Nx.all_close(profile.result, expected, atol: 1.0e-6)) == 1
    end
  end

  test "a large cache is not touched before it is written, and is zeros there" do
    fill = &Nx.put_slice(Nx.broadcast(0.0, {&3, 64}), [&2, 0], &1)

    listing = fn size ->
      program =
        EXLA.Graph.build([EXLA.Typespec.tensor({:f, 32}, {1, 64})], fn row ->
          zero = EXLA.Graph.constant(0, EXLA.Typespec.tensor({:s, 32}, {}))
          cache = EXLA.Graph.constant(0.0, EXLA.Typespec.tensor({:f, 32}, {size, 64}))
          EXLA.Graph.op(:put_slice, [cache, row, zero, zero])
        end)

      EXLA.Executable.listing(EXLA.Executable.compile(program, client: :host, engine: :native))
    end

    assert listing.(8000) == ["untouched zeros", "put_slice, in place"]
    assert listing.(800) == ["copy", "put_slice, in place"]

    # The memory of one run's result must not come back as the next one's zeros.
    for at <- [5, 7000, 9] do
      cache =
        EXLA.jit_apply(&fill.(&1, &2, 8000), [Nx.broadcast(1.0, {2, 64}), at], engine: :native)

      assert {Nx.to_number(Nx.sum(cache)), Nx.to_number(cache[at][0])} == {128.0, 1.0}
      Nx.backend_deallocate(cache)
    end
  end
end
