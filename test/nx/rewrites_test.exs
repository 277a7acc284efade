defmodule EXLA.RewritesTest do
  # The passes for attention, caches, normalisation and loops, against the same program run op by op.
  # What a GPU gets runs on the CPU plugin, with plain ops in the place of cuDNN's call.
  use EXLA.Test.NxCase, async: true

  import Nx.Defn

  alias EXLA.Defn.Options
  alias EXLA.Test.Layers

  @tolerances %{f64: 1.0e-10, f32: 2.0e-5, f16: 1.0e-2, bf16: 8.0e-2}

  defp options(target, without \\ [])
  defp options(:gpu, without), do: Options.own(options(:device, without), :target, :cuda)
  defp options(:gpu_without_cudnn, without), do: options(:gpu, [:cudnn_attention | without])

  defp options(target, without) do
    place = if target == :device, do: [client: :device], else: [client: :host, engine: target]
    [cache: false, without_rules: [:size_thresholds | without]] ++ place
  end

  # Gives the program's report.
  defp check(%{fun: fun, arguments: arguments, form: form}, options) do
    expected = Nx.Defn.jit_apply(fun, arguments, compiler: Nx.Defn.Evaluator)
    context = "#{inspect(form)} with #{inspect(options)}"

    [report] =
      compilations(fn ->
        assert_close(
          EXLA.jit_apply(fun, arguments, options),
          expected,
          @tolerances[form.type],
          context
        )
      end)

    report
  end

  defp rules(changes, target), do: check(Layers.attention(changes), options(target)).rules
  defp reasons(report, rule), do: for({{^rule, reason}, _} <- report.declined, do: reason)

  common = ~w(fused_attention grouped_heads small_state sliced_matmul)

  for {target, count, rules} <- [
        {:native, 150, ~w(tiled_attention key_prefixes) ++ common},
        {:xla, 30, ["key_prefixes" | common]},
        {:gpu, 60, ~w(cudnn_attention normalization query_blocks) ++ common},
        {:gpu_without_cudnn, 30, ~w(key_prefixes query_blocks)}
      ] do
    @tag xla: target == :xla, timeout: :infinity
    test "random layers give their op-by-op results on #{target}" do
      first = String.to_integer(System.get_env("EXLA_TEST_SEED", "1"))
      seeds = first..(first + rounds(unquote(count), 1000) - 1)

      fired =
        Enum.flat_map(seeds, &Map.keys(check(Layers.program(&1), options(unquote(target))).rules))

      assert first != 1 or unquote(rules) -- fired == []
    end
  end

  describe "attention" do
    test "keeps Nx's answer for a row with every key masked" do
      for target <- [:native, :gpu], order <- [:none, :causal], fill <- [:least, :infinite] do
        assert %{"fused_attention" => 1} =
                 rules([padding: :all, order: order, fill: fill], target)
      end
    end

    test "lets no NaN or infinity through a mask that replaces scores" do
      for target <- [:native, :device, :gpu],
          {queries, order} <- [{1, :none}, {6, :none}, {6, :causal}, {12, :causal}, {6, :window}],
          {bad, fill} <- [nan: :least, infinity: :infinite, nan: :billion] do
        form = [masking: :replace, padding: :left, queries: queries, order: order, fill: fill]
        %{arguments: [query, key, value, extras]} = layer = Layers.attention(form)

        kept =
          extras.padding
          |> Nx.put_slice([0, 1], t([[0], [0]]))
          |> Nx.put_slice([0, 0], t([[1], [1]]))

        poisoned =
          Nx.select(Nx.broadcast(kept, key.shape, axes: [0, 1]), key, t(bad, type: :bf16))

        arguments = [
          query,
          poisoned,
          value,
          %{extras | padding: Nx.as_type(kept, extras.padding.type)}
        ]

        report = check(%{layer | arguments: arguments}, options(target))

        assert is_map_key(report.rules, "tiled_attention") == (target == :native)

        assert is_map_key(report.rules, "cudnn_attention") ==
                 (target == :gpu and order != :window)
      end
    end

    test "says why it was not recognised" do
      report = check(Layers.attention(use: :weights), options(:gpu))

      assert [<<"the scores or weights are used elsewhere", _::binary>>] =
               reasons(report, "fused_attention")

      assert ["the scores or weights are needed whole"] = reasons(report, "query_blocks")

      %{fun: fun, arguments: arguments} = Layers.attention(type: :f32)

      assert ExUnit.CaptureLog.capture_log(fn ->
               EXLA.jit_apply(fun, arguments, [debug: true] ++ options(:gpu))
             end) =~ "cudnn_attention: declined 1, since cuDNN takes only f16 and bf16"
    end

    test "and its gradient go by blocks of queries, with a rest that fills no block" do
      changes = [use: :gradient, type: :f32, queries: 7, order: :causal, bias?: true]
      assert %{"query_blocks" => loops} = rules(changes, :gpu)
      assert loops in 2..3
    end

    test "reads nothing past the filled part of a cache" do
      for target <- [:native, :gpu_without_cudnn] do
        %{fun: fun, arguments: [query, key, value, extras]} =
          Layers.attention(type: :f32, queries: 3, spare: 13, order: :causal)

        poisoned =
          Nx.put_slice(value, [0, 4, 0, 0], Nx.broadcast(Nx.Constants.nan(), {2, 12, 2, 8}))

        run = &EXLA.jit_apply(fun, [query, key, &1, extras], options(target))
        assert_close(run.(poisoned), run.(value), 0)
      end
    end
  end

  describe "a cache of repeated heads" do
    defp state_of(program) do
      text = EXLA.to_mlir_module(program.fun, program.arguments, target: :cuda).mlir_module

      [_, state] =
        Regex.run(~r/^    \}\) : \(([^)]*xi32>[^)]*|[^)]*<i32>[^)]*)\) -> \(.*bf16/m, text)

      state
    end

    test "is kept at the key's heads" do
      program = Layers.attention(use: :generation, group: 3)
      assert %{"small_state" => 2, "grouped_heads" => 2} = check(program, options(:native)).rules
      assert length(String.split(state_of(program), "2x14x2x8xbf16")) == 3
    end

    test "stays whole if something else reads it, which would expand it in every round" do
      %{arguments: [query, key | _]} = Layers.attention(group: 3, type: :f32)
      program = %{fun: &summed_cache/2, arguments: [query, key], form: %{type: :f32}}
      rules = check(program, options(:native)).rules
      assert rules["fused_attention"] == 1 and rules["small_state"] == nil
    end

    defnp summed_cache(query, key) do
      query = Nx.transpose(query, axes: [0, 2, 1, 3])
      empty = Nx.broadcast(0.0, query)

      {_, _, _, total, _} =
        while {query, key, cache = empty, total = empty, at = 0}, at < 4 do
          new = key |> Nx.slice_along_axis(at, 1, axis: 1) |> Nx.reshape({2, 2, 1, 1, 8})
          new = new |> Nx.broadcast({2, 2, 3, 1, 8}) |> Nx.reshape({2, 6, 1, 8})
          cache = Nx.put_slice(cache, [0, 0, at, 0], new)
          scores = Nx.dot(query, [3], [0, 1], cache, [3], [0, 1])
          powers = Nx.exp(scores - Nx.reduce_max(scores, axes: [3], keep_axes: true))
          weights = powers / Nx.sum(powers, axes: [3], keep_axes: true)

          {query, key, cache, total + cache + Nx.dot(weights, [3], [0, 1], cache, [2], [0, 1]),
           at + 1}
        end

      total
    end
  end

  describe "on a GPU" do
    test "a row of equal numbers is normalised to exactly zero" do
      fun = fn x ->
        centred = Nx.subtract(x, Nx.mean(x, axes: [1], keep_axes: true))
        variance = Nx.mean(Nx.pow(centred, 2), axes: [1], keep_axes: true)
        Nx.multiply(centred, Nx.rsqrt(Nx.add(variance, 1.0e-12)))
      end

      x = Nx.broadcast(t([[1.0], [-3.0], [1000.0]]), {3, 49})

      assert [%{rules: %{"normalization" => 1}}] =
               compilations(fn ->
                 assert_close(EXLA.jit_apply(fun, [x], options(:gpu)), Nx.multiply(x, 0), 0)
               end)
    end

    test "a random draw has no loop, and the same bits" do
      draw = &Nx.Random.randint(&1, 0, 1_000_000, shape: {5, 7})
      program = %{fun: draw, arguments: [Nx.Random.key(7)], form: %{type: :f64}}
      assert %{"unrolled_loop" => _} = check(program, options(:gpu)).rules
      refute EXLA.to_mlir_module(draw, program.arguments, target: :cuda).mlir_module =~ "while"
    end
  end

  describe "a value made before a loop" do
    defnp factor_then_loop(a) do
      {q, _r} = Nx.LinAlg.qr(a)
      {top, _indices} = Nx.top_k(a, k: 4)
      {noise, _key} = Nx.Random.uniform(Nx.Random.key(Nx.as_type(a[0][0], :s64)), shape: {4, 4})
      chosen = if a[0][1] > 0, do: Nx.sort(a), else: a

      {total, _} =
        while {total = Nx.broadcast(0.0, a), fixed = {q, top, noise, chosen}}, _ <- 1..50 do
          {q, top, noise, chosen} = fixed
          {total + q + top + noise + chosen, fixed}
        end

      total
    end

    test "is made once, whatever made it" do
      a = Nx.add(Nx.eye(4), Nx.iota({4, 4}, type: :f32))
      options = [client: :host, engine: :native]
      calls = Map.new(EXLA.profile(&factor_then_loop/1, [a], options).ops, &{&1.name, &1.calls})
      assert %{"qr_reduced" => 1, "top_k" => 1, "sort" => 1} = calls
      # The draw has some hundred steps of its own, and the loop a few in each round.
      assert Enum.sum(Map.values(calls)) < 400
      check(%{fun: &factor_then_loop/1, arguments: [a], form: %{type: :f32}}, options(:gpu))
    end
  end
end
