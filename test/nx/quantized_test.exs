defmodule EXLA.QuantizedTest do
  # EXLA.quantize/3, and what ops, programs and publications do with its tensors and with other views.
  use EXLA.Test.NxCase, async: true

  import Nx.Defn
  import Peer, only: [on: 3]

  alias EXLA.{Encoding, Shared}
  alias EXLA.Test.Lazy

  @moduletag :tmp_dir
  @engines [[engine: :native], [engine: :xla], [client: :device]]

  defp normal(shape, seed \\ 0), do: elem(Nx.Random.normal(Nx.Random.key(seed), shape: shape), 0)

  defp dense(tensor),
    do: Nx.reshape(Nx.from_binary(Nx.to_binary(tensor), tensor.type), tensor.shape)

  defp blocks(tensor, format, axis),
    do: EXLA.quantize(tensor, format, by_path: fn _, _ -> {format, axis: axis} end)

  defp steps(fun, arguments),
    do: Enum.map(EXLA.profile(fun, arguments, engine: :native).ops, & &1.name)

  defp error(actual, expected) do
    assert {actual.shape, actual.type} == {expected.shape, expected.type}
    norm = &Nx.to_number(Nx.LinAlg.norm(Nx.flatten(Nx.as_type(&1, :f64))))
    norm.(Nx.subtract(Nx.as_type(actual, :f64), expected)) / norm.(expected)
  end

  defp stored(tensor) do
    {stored, steps} = Encoding.of(tensor)
    if format = steps[:dequantize], do: {format, elem(stored.shape, 0)}
  end

  describe "quantize/3" do
    test "keeps type, shape and names, and is close" do
      for {format, bound} <- [q8_0: 0.007, q6_k: 0.02, q4_k: 0.075, q4_0: 0.09],
          type <- [:f32, :bf16, :f16] do
        original = normal({512, 24}) |> Nx.as_type(type) |> Nx.rename([:in, :out])
        quantized = EXLA.quantize(original, format)
        assert {quantized.names, stored(quantized)} == {[:in, :out], {format, 24}}
        assert error(quantized, original) < bound
        assert inspect(quantized) =~ "quantized as #{format}"
      end
    end

    test "runs the blocks along what each layer contracts, and leaves the rest" do
      params = %{
        "dense" => %{"kernel" => normal({64, 96}), "bias" => normal({96})},
        "embedder.token_embedding" => %{"kernel" => normal({160, 64})},
        "embedder.projection" => %{"kernel" => normal({32, 64})},
        "head" => %{"kernel" => normal({160, 64}, 1)},
        "torch.weight" => normal({96, 64}),
        "others" =>
          {normal({50, 64}), normal({32, 32, 32}), Nx.iota({32, 32}), normal({32, 1}), 3}
      }

      assert %{
               "dense" => %{"kernel" => {:q4_0, 96}, "bias" => nil},
               "embedder.token_embedding" => %{"kernel" => {:q4_0, 160}},
               "embedder.projection" => %{"kernel" => {:q4_0, 64}},
               "head" => %{"kernel" => {:q4_0, 160}},
               "torch.weight" => {:q4_0, 96},
               "others" => {nil, nil, nil, nil, nil}
             } = Nx.Defn.Composite.traverse(EXLA.quantize(params, :q4_0), &stored/1)
    end

    test "warns if most weights do not divide into the format's blocks" do
      params = %{wide: Nx.broadcast(1.0, {384, 2}), narrow: Nx.broadcast(2.0, {256, 2})}
      log = &ExUnit.CaptureLog.capture_log(fn -> EXLA.quantize(params, :q6_k, &1) end)
      assert log.([]) =~ "left 60% of the weights dense"

      refute log.(by_path: fn path, _ -> if path == [:wide], do: :keep, else: :default end) =~
               "left 60%"
    end

    test "lets the caller choose by path" do
      params = %{
        a: {normal({256, 32}), normal({256, 32})},
        b: normal({256, 32}),
        c: normal({256, 32})
      }

      choices = %{[:a, 0] => :keep, [:a, 1] => :q6_k, [:b] => {:q8_0, axis: 1}, [:c] => :default}

      quantized =
        EXLA.quantize(params, :q4_k, by_path: fn path, %{shape: {256, 32}} -> choices[path] end)

      assert Nx.Defn.Composite.traverse(quantized, &stored/1) ==
               %{a: {nil, {:q6_k, 32}}, b: {:q8_0, 256}, c: {:q4_k, 32}}
    end

    test "takes lazy tensors and those of other backends, and loads each once" do
      {test, weight} = {self(), normal({32, 8})}

      lazy = %Lazy{
        template: Nx.to_template(weight),
        load: fn -> send(test, :loaded) && weight end
      }

      {first, second} = EXLA.quantize({lazy, Nx.backend_copy(weight, Nx.BinaryBackend)}, :q8_0)
      assert {stored(first), Nx.to_binary(first)} == {{:q8_0, 8}, Nx.to_binary(second)}
      assert_received :loaded
      refute_received :loaded
    end

    test "makes one set of blocks for tied weights" do
      table = normal({512, 64})
      params = %{"embedding" => table, "head" => dense(table), "out" => Nx.transpose(table)}
      quantized = EXLA.quantize(params, :q8_0)
      address = &Nx.to_pointer(elem(Encoding.of(&1), 0)).address
      Nx.backend_deallocate(quantized["embedding"])

      assert Nx.to_binary(quantized["out"]) ==
               Nx.to_binary(Nx.transpose(dense(quantized["head"])))

      assert address.(quantized["out"]) == address.(quantized["head"])
    end

    test "names the tensor that it cannot take" do
      spoiled = &%{"layer" => %{"kernel" => Nx.put_slice(normal({32, 4}), [7, 1], t([[&1]]))}}

      for {pattern, params, options} <- [
            {~r/at \["layer", "kernel"\]: it holds NaN or infinity/, spoiled.(:nan), []},
            {~r/NaN or infinity/, spoiled.(:neg_infinity), []},
            {~r/at \["layer", "kernel"\]: its values are too large/, spoiled.(1.0e9), []},
            {~r/multiple of 256, and it is 32/, spoiled.(1.0), by_path: fn _, _ -> :q4_k end},
            {~r/only a matrix/, %{bias: t([1.0])}, by_path: fn _, _ -> :q8_0 end},
            {~r/:by_path to give.*got: true/, spoiled.(1.0), by_path: fn _, _ -> true end},
            {~r/container of tensors/, %{spec: "llama"}, []}
          ],
          do:
            assert_raise(ArgumentError, pattern, fn -> EXLA.quantize(params, :q4_0, options) end)

      assert_raise ArgumentError, ~r/a format among/, fn -> EXLA.quantize(t([1.0]), :q5_0) end
    end
  end

  describe "an op" do
    # Blocks along either axis, and the views that a loader makes of a mapped matrix.
    defp encoded(folder) do
      Shared.publish({Nx.as_type(normal({256, 128}), :bf16), normal({256, 128})},
        name: {:file, "#{folder}/m"}
      )

      {narrow, wide} = Shared.open({:file, "#{folder}/m"})
      weight = normal({128, 256})

      all = [
        blocks(weight, :q4_0, 0),
        blocks(weight, :q6_k, 1),
        blocks(Nx.as_type(weight, :bf16), :q8_0, 0),
        narrow |> Nx.transpose() |> Nx.as_type(:f32),
        Nx.transpose(wide)
      ]

      for tensor <- all, do: assert({_stored, [_ | _]} = Encoding.of(tensor))
      all
    end

    test "other than a matmul sees exactly the decoded value", %{tmp_dir: folder} do
      ids = t([[3, 100], [0, 3]])

      ops = [
        & &1,
        &Nx.abs/1,
        &Nx.argmax(&1, axis: 1),
        &Nx.as_type(&1, :s8),
        &Nx.as_type(Nx.as_type(&1, :f16), :f32),
        &Nx.bitcast(Nx.as_type(&1, :f32), :u32),
        &Nx.transpose/1,
        &Nx.flatten/1,
        &Nx.transpose(Nx.reshape(&1, {4, 32, 256}), axes: [1, 0, 2]),
        &Nx.reshape(Nx.transpose(Nx.reshape(&1, {4, 32, 256}), axes: [1, 0, 2]), {128, 256}),
        &Nx.take(&1, ids, axis: 0),
        &Nx.take(&1, ids, axis: 1),
        &Nx.take(Nx.transpose(&1), ids, axis: 1),
        &Nx.gather(&1, t([[5], [1]]), axes: [0]),
        &Nx.gather(&1, ids),
        &Nx.slice(&1, [t(7), 0], [9, 256], strides: [2, 1]),
        &Nx.slice(&1, [0, t(250)], [128, 20]),
        &Nx.slice(&1, [3, 5], [40, 50]),
        &Nx.put_slice(&1, [1, 1], t([[5.0]])),
        &Nx.concatenate([&1, &1])
      ]

      all = &List.to_tuple(Enum.map(ops, fn op -> op.(&1) end))

      bits =
        &Enum.map(Tuple.to_list(&1), fn x -> {x.type, x.shape, :erlang.md5(Nx.to_binary(x))} end)

      for tensor <- encoded(folder) do
        expected = bits.(all.(dense(tensor)))
        assert bits.(all.(tensor)) == expected
        assert bits.(all.(Nx.backend_copy(tensor, {EXLA.Backend, client: :device}))) == expected

        for options <- @engines,
            do: assert(bits.(EXLA.jit_apply(all, [tensor], options)) == expected)
      end
    end

    test "that multiplies is close to it, in every arrangement", %{tmp_dir: folder} do
      arguments = {normal({128}), normal({2, 3, 128}), normal({256, 5}), normal({128, 256}, 1)}

      all = fn weight, {row, batch, columns, same} ->
        {Nx.dot(row, weight), Nx.dot(batch, weight), Nx.dot(weight, columns),
         Nx.dot(weight, [0], batch, [2]), Nx.dot(columns, [0], weight, [1]),
         Nx.dot(weight, [1], weight, [1]), Nx.dot(Nx.as_type(batch, :bf16), weight),
         Nx.dot(Nx.iota({2, 128}), weight), Nx.dot(weight, [0, 1], same, [0, 1]),
         Nx.dot(weight, [1], [0], same, [1], [0]), Nx.dot(Nx.as_type(row, :f64), weight),
         Nx.dot(
           Nx.reshape(
             Nx.transpose(Nx.reshape(weight, {4, 16, 2, 256}), axes: [0, 2, 1, 3]),
             {128, 256}
           ),
           columns
         ), Nx.dot(batch, weight[[.., 10..40]])}
      end

      for tensor <- encoded(folder) do
        expected = Tuple.to_list(all.(dense(tensor), arguments))
        compiled = for options <- @engines, do: EXLA.jit_apply(all, [tensor, arguments], options)

        for results <- [all.(tensor, arguments) | compiled],
            {actual, expected} <- Enum.zip(Tuple.to_list(results), expected),
            do: assert(error(actual, expected) < if(stored(tensor), do: 0.012, else: 1.0e-5))
      end
    end

    test "that reads the first elements gets them right", %{tmp_dir: folder} do
      for tensor <- encoded(folder),
          view <- [tensor, Nx.reshape(tensor, {2, 64, 256})],
          limit <- [1, 300, 9000] do
        size = limit * div(elem(view.type, 1), 8)
        assert Nx.to_binary(view, limit: limit) == binary_part(Nx.to_binary(view), 0, size)
      end
    end

    test "with an index out of range names the tensor's own shape", %{tmp_dir: folder} do
      for tensor <- encoded(folder), take <- [&Nx.take/2, EXLA.jit(&Nx.take/2)] do
        assert_raise ArgumentError,
                     "index 128 is out of bounds for axis 0 in shape {128, 256}",
                     fn ->
                       take.(tensor, t([128]))
                     end
      end
    end

    test "that exports it gets the value", %{tmp_dir: folder} do
      for tensor <- encoded(folder), mode <- [:ipc, :local] do
        expected = Nx.to_binary(tensor)

        view =
          Nx.from_pointer(
            EXLA.Backend,
            Nx.to_pointer(tensor, mode: mode),
            tensor.type,
            tensor.shape
          )

        assert Nx.to_binary(view) == expected
      end
    end
  end

  describe "a program" do
    test "whose large graph is kept serialized still takes other formats, and is dumped" do
      {x, weight} = {normal({2, 32}), normal({32, 8}, 1)}

      shifted = fn x, w ->
        Enum.reduce(1..1500, Nx.dot(x, w), &Nx.negate(Nx.add(&2, &1 / 1500)))
      end

      program = EXLA.compile(shifted, [x, weight], engine: :native)

      for format <- [:q8_0, :q4_0], stored = blocks(weight, format, 0) do
        assert error(program.(x, stored), shifted.(x, dense(stored))) < 0.02
      end

      graph =
        EXLA.Graph.build([x.data.buffer.typespec], fn x ->
          Enum.reduce(1..2500, x, fn _, y -> EXLA.Graph.op(:reverse, [y]) end)
        end)

      dump = EXLA.Executable.dump(EXLA.Executable.compile(graph, engine: :native))
      [result] = EXLA.Executable.run(EXLA.Executable.load(dump), [x.data.buffer])
      assert EXLA.DeviceBuffer.read(result) == Nx.to_binary(x)
    end

    defn decode(table, kernel, ids) do
      {state, _} =
        while {state = Nx.take(table, ids), {table, kernel, i = 0}}, i < 3 do
          {Nx.tanh(Nx.dot(state, kernel)), {table, kernel, i + 1}}
        end

      Nx.dot(state, [1], table, [1])
    end

    test "reads blocks in its loops, and follows how each call's arguments are stored" do
      params = %{embedding: normal({1000, 256}), kernel: Nx.divide(normal({256, 256}), 16)}

      for format <- [:q4_0, :q4_k], ids <- [t([1]), t([5, 6, 7])] do
        %{embedding: table, kernel: kernel} = EXLA.quantize(params, format)
        profile = EXLA.profile(&decode/3, [table, kernel, ids], engine: :native)

        assert Enum.sum(
                 for op <- profile.ops, op.name =~ "quantized matmul (#{format}", do: op.calls
               ) == 4

        assert Enum.all?(profile.ops, &(&1.bytes_out < 64_000))
        assert error(profile.result, decode(dense(table), dense(kernel), ids)) < 0.02
      end
    end

    test "that is first called with blocks is built for them, and still takes dense weights" do
      {x, weight} = {normal({2, 64}), EXLA.quantize(normal({64, 24}, 1), :q8_0)}

      for options <- @engines, run <- [&Nx.dot(&1, &2), fn x, _ -> Nx.dot(x, weight) end] do
        call = &EXLA.jit_apply(run, [x, &1], options)
        assert [%{rules: rules}] = compilations(fn -> call.(weight) end)
        assert %{"quantized_matmul" => 1} = rules
        expected = Nx.dot(x, dense(weight))
        assert error(call.(weight), expected) < 0.02
        assert error(call.(dense(weight)), expected) < 0.02
      end
    end

    test "reads a mapped matrix where it lies", %{tmp_dir: folder} do
      view = Enum.at(encoded(folder), 3)
      assert [_matmul] = steps(&Nx.dot/2, [normal({1, 128}), view])

      assert Enum.all?(
               EXLA.profile(&Nx.take/2, [view, t([1])], engine: :native).ops,
               &(&1.bytes_out <= 1024)
             )
    end

    defn lora_step(%{frozen: {first, second}, down: down, up: up} = params, x, y) do
      {loss, {to_down, to_up}} =
        value_and_grad({down, up}, fn {down, up} ->
          hidden = Nx.tanh(Nx.dot(x, first) + Nx.dot(Nx.dot(x, down), up))
          Nx.mean((Nx.dot(hidden, second) - y) ** 2)
        end)

      {loss, to_up, %{params | down: down - to_down, up: up - to_up}}
    end

    test "trains an adapter through frozen blocks, and returns them as blocks" do
      frozen =
        EXLA.quantize({Nx.divide(normal({64, 96}), 8), Nx.divide(normal({96, 32}), 8)}, :q4_0)

      params = %{
        frozen: frozen,
        down: Nx.divide(normal({64, 4}, 1), 8),
        up: Nx.broadcast(0.0, {4, 96})
      }

      data = [normal({8, 64}, 2), normal({8, 32}, 3)]
      plain = %{params | frozen: Nx.Defn.Composite.traverse(frozen, &dense/1)}
      {first, gradient, _} = EXLA.jit_apply(&lora_step/3, [plain | data])

      for options <- @engines do
        step =
          &EXLA.jit_apply(fn p, x, y -> lora_step(p, x, y) end, [elem(&1, 2) | data], options)

        assert error(elem(step.({nil, nil, params}), 1), gradient) < 0.02

        {last, _, trained} =
          Enum.reduce(1..60, {nil, nil, params}, fn _, state -> step.(state) end)

        assert Nx.to_number(last) < 0.6 * Nx.to_number(first)
        assert Nx.Defn.Composite.traverse(trained.frozen, &stored/1) == {{:q4_0, 96}, {:q4_0, 32}}
      end

      refute "dequantize" in steps(&lora_step/3, [params | data])
    end

    test "that has no graph, or is sharded, gets the value", %{tmp_dir: folder} do
      weight = EXLA.quantize(normal({32, 4}), :q8_0)
      File.write!("#{folder}/f.mlir", EXLA.to_mlir_module(&Nx.negate/1, [weight]).mlir_module)
      assert_close(EXLA.load_stablehlo!("#{folder}/f.mlir").(weight), Nx.negate(dense(weight)))

      total =
        EXLA.shard_jit(&Nx.sum/1, %Nx.Mesh{name: "m", shape: {2}},
          input_shardings: [%{0 => [0]}],
          client: :host
        )

      assert_close(
        hd(total.([[weight], [weight]])),
        Nx.multiply(Nx.sum(dense(weight)), 2),
        1.0e-4
      )
    end

    test "fills a slot from it, and for a GPU takes only its blocks" do
      weight = EXLA.quantize(normal({64, 4}), :q4_0)
      slot = Shared.slot(weight)
      Shared.fill(slot, & &1, [weight])
      assert Nx.to_binary(slot) == Nx.to_binary(weight)

      text = EXLA.to_mlir_module(&Nx.dot/2, [normal({1, 64}), weight], target: :cuda).mlir_module
      assert text =~ ~r/@main\(%\w+: tensor<1x64xf32>, %\w+: tensor<4x36xui8>\)/
      refute text =~ "dot_general"
    end
  end

  describe "a publication" do
    defp size_of(container, options \\ []) do
      name = unique_name()
      Shared.publish(container, [name: name] ++ options)
      {Enum.find(Shared.list(), &(&1.name == name)).size, Shared.open(name)}
    end

    test "keeps the blocks, for other nodes and in a file", %{tmp_dir: folder} do
      params =
        EXLA.quantize(%{kernel: Nx.as_type(normal({256, 64}), :bf16), bias: t([1.0])}, :q4_k)

      assert {size, _opened} = size_of(params)
      assert size == 256 + 64 * 144

      for source <- [Shared.publish(params), Shared.publish(params, name: {:file, "#{folder}/m"})] do
        assert {:q4_k, Nx.to_binary(params.kernel)} ==
                 (on start_peer(), source: source do
                    %{kernel: kernel} = Shared.open(source)
                    {Encoding.format(kernel), Nx.to_binary(kernel)}
                  end)

        assert stored(Shared.open(source, client: :device).kernel) == {:q4_k, 64}
      end
    end

    test "stores tied weights once, whether they are copies, transposes or blocks" do
      table = normal({256, 128})
      almost = Nx.put_slice(table, [255, 127], t([[9.0]]))
      square = normal({128, 128}, 1)
      quantized = blocks(normal({512, 256}), :q8_0, 1)

      for {container, expected} <- [
            {{table, dense(table), Nx.transpose(table), Nx.backend_copy(table, Nx.BinaryBackend)},
             131_072},
            {{square, Nx.transpose(square)}, 65_536},
            {{table, almost, Nx.transpose(Nx.negate(almost)), Nx.reshape(table, {128, 256})},
             4 * 131_072},
            {{quantized, Nx.transpose(quantized), Nx.backend_copy(quantized, EXLA.Backend)},
             512 * 272}
          ] do
        assert {^expected, opened} = size_of(container)
        bits = &Enum.map(tl(Tuple.to_list(&1)), fn x -> {x.shape, Nx.to_binary(x)} end)
        Nx.backend_deallocate(elem(opened, 0))
        assert bits.(opened) == bits.(container)
      end
    end

    test "that anyone may write stores each tensor as its value" do
      quantized = blocks(normal({256, 128}), :q8_0, 1)
      assert {262_144, {first, second}} = size_of({quantized, quantized}, permissions: 0o600)
      Shared.write(first, Nx.broadcast(0.0, {256, 128}))
      assert Nx.to_binary(second) == Nx.to_binary(quantized)
    end

    test "of version 3 opens" do
      %{kernel: kernel, table: table, tied: tied} =
        Shared.open({:file, "test/fixtures/file_v3.bin"})

      assert {kernel.type, stored(kernel)} == {{:bf, 16}, {:q4_0, 2}}
      assert Nx.to_flat_list(kernel) == List.flatten(List.duplicate([-8.0, 4.0], 32))
      assert_close(table, Nx.iota({128, 128}, type: :f32))
      assert_close(tied, Nx.transpose(Nx.iota({128, 128}, type: :f32)))
    end
  end
end
