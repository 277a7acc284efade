defmodule EXLA.DevicesTest do
  # Many devices and many nodes.
  use EXLA.Test.NxCase, async: true

  import Peer, only: [on: 2, on: 3]

  defp mesh(shape), do: %Nx.Mesh{name: "mesh", shape: shape}

  for count <- [2, 4] do
    @tag :xla
    test "rows split over #{count} devices stay split" do
      {x, w} = {Nx.iota({4, 3}, type: :f32, names: [:rows, nil]), Nx.iota({3, 2}, type: :f32)}
      shards = for rows <- Nx.to_batched(x, div(4, unquote(count))), do: [rows, w]

      results =
        EXLA.shard_jit(&%{y: Nx.dot(&1, &2)}, mesh({unquote(count)}),
          input_shardings: [%{rows: [0]}, %{}]
        ).(shards)

      assert Enum.map(results, & &1.y.data.buffer.device_id) ==
               Enum.to_list(0..(unquote(count) - 1))

      assert_close(Nx.concatenate(Enum.map(results, & &1.y)), Nx.dot(x, w))
    end
  end

  @tag :xla
  test "a contracted axis that is split over a 2 by 2 mesh is summed across devices" do
    {x, w, bias} = {Nx.iota({4, 4}), Nx.iota({4, 2}), t([100, 200])}
    half = &((2 * &1)..(2 * &1 + 1))

    shards =
      for row <- 0..1, column <- 0..1, do: [x[[half.(row), half.(column)]], w[half.(column)]]

    fun = &Nx.add(Nx.dot(&1, &2), bias)

    [top, also_top, bottom, _] =
      EXLA.shard_jit(fun, mesh({2, 2}), input_shardings: [%{0 => [0], 1 => [1]}, %{0 => [1]}]).(
        shards
      )

    assert_close(also_top, top)
    assert_close(Nx.concatenate([top, bottom]), fun.(x, w))
  end

  @tag :xla
  test "a program that fits on only one of its devices raises, and the client stays usable" do
    peer = start_peer()

    on peer do
      spread = fn size ->
        &Nx.broadcast(Nx.sum(Nx.cumulative_sum(Nx.broadcast(&1, {size, 2}))), {size})
      end

      run =
        &EXLA.shard_jit(spread.(&1), %Nx.Mesh{name: "pair", shape: {2}},
          input_shardings: [%{0 => [0]}]
        ).([[Nx.tensor([1])], [Nx.tensor([2])]])

      run.(1)
    end

    limit_memory(peer, 1_500_000_000)
    assert_error(:out_of_memory, ~r/cannot allocate/, fn -> on(peer, do: run.(200_000_000)) end)
    assert on(peer, do: Enum.map(run.(1), &Nx.to_list/1)) == [[3], [3]]
  end

  @tag :xla
  test "a wrong mesh, sharding or shard is named" do
    run = &EXLA.shard_jit(fn x -> Nx.sum(x) end, mesh(&1), input_shardings: &2).(&3)
    pair = [[t([1])], [t([2])]]

    assert_raise ArgumentError, ~r/8 devices, but client :host has 4/, fn ->
      run.({8}, [%{}], pair)
    end

    assert_raise ArgumentError, ~r/each of the mesh's 4 devices, got 2/, fn ->
      run.({4}, [%{}], pair)
    end

    assert_raise ArgumentError, ~r/a map for each of the 1 tensors/, fn ->
      run.({2}, nil, pair)
    end

    assert_raise ArgumentError, ~r/distinct axes of the mesh/, fn ->
      run.({2}, [%{0 => [1]}], pair)
    end

    assert_raise ArgumentError, ~r/to be s32\[1\], got s32\[2\]/, fn ->
      run.({2}, [%{0 => [0]}], [[t([1])], [t([2, 3])]])
    end
  end

  test "a serving with partitions uses every device", %{test: name} do
    test = self()

    serving =
      Nx.Serving.new(
        fn options ->
          double = Nx.Defn.jit(&Nx.multiply(&1, 2), options)

          &tap(double.(&1), fn y ->
            send(test, {:device, y.data.buffer.device_id}) && Process.sleep(100)
          end)
        end,
        compiler: EXLA
      )

    start_supervised!({Nx.Serving, serving: serving, name: name, partitions: true, batch_size: 1})

    results =
      Task.async_stream(1..8, &Nx.to_list(Nx.Serving.batched_run(name, Nx.Batch.stack([&1]))),
        max_concurrency: 8,
        timeout: :infinity
      )

    assert Enum.to_list(results) == for(n <- 1..8, do: {:ok, [2 * n]})
    for id <- 0..3, do: assert_received({:device, ^id})
  end

  test "a serving streams its hooks and batches", %{test: name} do
    {module, observe} =
      if function_exported?(Nx, :io_call, 2), do: {Nx, :io_call}, else: {Nx.Defn.Kernel, :hook}

    fun = &Nx.add(apply(module, observe, [Nx.multiply(&1, 2), :doubled]), 1)
    serving = fun |> Nx.Serving.jit(compiler: EXLA) |> Nx.Serving.streaming(hooks: [:doubled])
    start_supervised!({Nx.Serving, serving: serving, name: name, batch_size: 2})

    assert [{:doubled, doubled}, {:batch, result, _}] =
             Enum.to_list(Nx.Serving.batched_run(name, Nx.Batch.stack([1, 2])))

    assert {Nx.to_list(doubled), Nx.to_list(result)} == {[2, 4], [3, 5]}
  end

  test "a serving answers another node with portable results, small and large" do
    [server, client] = start_connected(2)

    on server do
      serving =
        Nx.Serving.jit(&Nx.multiply(&1, 2), compiler: EXLA)
        |> Nx.Serving.distributed_postprocessing(&EXLA.Shared.portable/1)

      {:ok, _} = Nx.Serving.start_link(serving: serving, name: Doubler, batch_size: 1)
    end

    for size <- [2, 1_000_000] do
      on client, size: size do
        input = Nx.Batch.stack([Nx.broadcast(Nx.tensor(1, backend: EXLA.Backend), {size})])
        result = Nx.Serving.batched_run({:distributed, Doubler}, input)
        :ok
      end

      on(server, do: EXLA.Native.collect_garbage())
      assert on(client, do: Nx.to_number(Nx.sum(result))) == 2 * size
    end
  end

  test "another node reads what a serving streamed, after the serving's node has dropped it" do
    [server, client] = start_connected(2)

    on server do
      {module, observe} =
        if Code.ensure_loaded?(Nx) and function_exported?(Nx, :io_call, 2),
          do: {Nx, :io_call},
          else: {Nx.Defn.Kernel, :hook}

      fun = &Nx.add(apply(module, observe, [Nx.multiply(&1, 2), :doubled]), 1)
      plain = fun |> Nx.Serving.jit(compiler: EXLA) |> Nx.Serving.streaming(hooks: [:doubled])
      portable = Nx.Serving.distributed_postprocessing(plain, &EXLA.Shared.portable/1)

      for {name, serving} <- [{Plain, plain}, {Portable, portable}],
          do: {:ok, _} = Nx.Serving.start_link(serving: serving, name: name, batch_size: 1)
    end

    eventually(fn -> on(client, do: :pg.get_members(Nx.Serving.PG, Portable)) != [] end)

    for size <- [2, 1_000_000] do
      on client, size: size do
        input = Nx.Batch.stack([Nx.broadcast(Nx.tensor(1, backend: EXLA.Backend), {size})])
        stream = &Enum.to_list(Nx.Serving.batched_run({:distributed, &1}, input))
        [{:doubled, plain}, _batch] = stream.(Plain)
        [{:doubled, doubled}, {:batch, result, _}] = stream.(Portable)
        :ok
      end

      on(server, do: EXLA.Native.collect_garbage())

      assert on(client,
               do:
                 for(
                   x <- [plain, doubled, result],
                   do: Nx.to_number(EXLA.jit_apply(&Nx.sum/1, [x]))
                 )
             ) ==
               [2 * size, 2 * size, 3 * size]
    end
  end

  test "a :timeout covers the wait for the values of a stopped node" do
    [owner, user] = start_connected(2)

    on owner, user: user.node do
      [small, large] =
        for count <- [3, 100_000], do: Nx.broadcast(Nx.tensor(1, backend: EXLA.Backend), {count})

      theirs = EXLA.compile(&Nx.sum/1, [Nx.template({}, :s32)], timeout: 100)
      :erpc.call(user, :persistent_term, :put, [:sent, {small, large, theirs}])
    end

    on user, owner: owner.node do
      {small, large, theirs} = :persistent_term.get(:sent)
      ours = EXLA.compile(&Nx.sum/1, [Nx.template({3}, :s32)], timeout: 100)
      EXLA.compile(&Nx.sum/1, [Nx.template({100_000}, :s32)])
      graph = EXLA.Graph.build([small.data.buffer.typespec], &EXLA.Graph.op(:sum, [&1]))
      program = EXLA.Executable.compile(graph)
      group = EXLA.Group.join("stopped/#{System.pid()}", rank: 0, size: 1)

      calls = [
        fn -> EXLA.jit(&Nx.sum/1, timeout: 100).(large) end,
        fn -> EXLA.jit(&Nx.add(&1, hd(Nx.to_flat_list(small))), timeout: 100).(1) end,
        fn -> ours.(small) end,
        fn -> theirs.(1) end,
        fn -> EXLA.Executable.run(program, [small.data.buffer], timeout: 100) end,
        fn -> EXLA.Group.all_reduce(group, small, timeout: 100) end
      ]

      :ok
    end

    EXLA.Test.Sharing.while_paused(owner, fn ->
      time_out = fn ->
        for at <- 0..5 do
          assert_error(:timeout, ~r/waited for a value of node/, fn ->
            on(user, [at: at], do: Enum.at(calls, at).())
          end)
        end
      end

      time_out.()

      # Whoever sends to that node is now suspended.
      on user do
        flood =
          spawn(fn ->
            Enum.each(Stream.cycle([<<0::8_000_000>>]), &send({:nobody, owner}, &1))
          end)
      end

      eventually(fn -> on(user, do: Process.info(flood, :status)) == {:status, :suspended} end)
      time_out.()
      on(user, do: Process.exit(flood, :kill))
    end)

    assert on(user, do: Nx.to_number(Nx.sum(large))) == 100_000
  end

  test "a function that was first built for quantized weights works on another node" do
    [owner, user] = start_connected(2)

    assert [[64.0, 64.0], [64.0, 64.0]] ==
             (on owner, user: user.node do
                x = Nx.broadcast(Nx.tensor(1.0, backend: Nx.BinaryBackend), {64})
                dense = Nx.broadcast(Nx.tensor(1.0, backend: Nx.BinaryBackend), {64, 2})

                for engine <- [:native, :xla] do
                  EXLA.jit_apply(&Nx.dot/2, [x, EXLA.quantize(dense, :q8_0)], engine: engine)
                  compiled = EXLA.compile(&Nx.dot/2, [x, dense], engine: engine)
                  :erpc.call(user, fn -> Nx.to_list(compiled.(x, dense)) end)
                end
              end)
  end

  test "a tensor and a compiled function work on the node that they are sent to" do
    [owner, user] = start_connected(2)

    on owner, user: user.node do
      x = Nx.iota({100, 300}, backend: EXLA.Backend)
      corner = EXLA.compile(&Nx.add(&1, x)[99][299], [Nx.template({}, :s32)])
      :erpc.call(user, :persistent_term, :put, [:sent, {x, corner}])
    end

    assert {30_000, 29_999, 30_004, 2, shown} =
             (on user do
                {x, corner} = :persistent_term.get(:sent)

                results = [
                  Nx.add(x, 1)[99][299],
                  EXLA.jit_apply(&Nx.reduce_max/1, [x]),
                  corner.(5),
                  Nx.cumulative_sum(x)[0][2]
                ]

                List.to_tuple(Enum.map(results, &Nx.to_number/1) ++ [inspect(x, limit: 2)])
              end)

    assert shown =~ "[0, 1, ...]"
    Peer.kill(owner)
    assert_error(:remote, ~r/EXLA.Shared.portable/, fn -> on(user, do: Nx.add(x, 1)) end)
    assert on(user, do: inspect(x)) =~ "Unavailable: cannot use a value of node"
  end
end
