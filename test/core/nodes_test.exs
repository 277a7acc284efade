defmodule EXLA.NodesTest do
  # Sharing between real OS processes, and what their deaths leave behind.
  use ExUnit.Case, async: true

  import EXLA.Test.Helpers
  import Peer, only: [on: 2, on: 3]

  alias EXLA.{DeviceBuffer, Executable, Graph, Pointer, Typespec}

  defp export_from(peer, data) do
    on peer, data: data do
      buffer = DeviceBuffer.place_on_device(data, Typespec.tensor({:u, 8}, {byte_size(data)}))
      Pointer.export(buffer, mode: :ipc, lease: :infinity)
    end
  end

  test "a view outlives its exporter's clean exit, which removes its segments" do
    peer = start_peer()
    pointer = export_from(peer, "data")
    view = Pointer.import(pointer, bytes_spec(4))
    Peer.stop(peer)
    assert segments_like(pointer) == []
    assert DeviceBuffer.read(view) == "data"

    assert_error(:stale_pointer, ~r/its node is gone/, fn ->
      Pointer.import(pointer, bytes_spec(4))
    end)
  end

  test "a killed node's segments go at the next export or start, and a live one's stay" do
    alive = export_from(start_peer(), "kept")

    for next <- [fn -> Pointer.export(bytes("a"), mode: :ipc) end, &start_peer/0] do
      peer = start_peer()
      pointer = export_from(peer, "data")
      view = Pointer.import(pointer, bytes_spec(4))
      Peer.kill(peer)
      next.()
      assert segments_like(pointer) == []

      assert DeviceBuffer.read(Pointer.import(Pointer.export(view, mode: :ipc), bytes_spec(4))) ==
               "data"

      assert DeviceBuffer.read(Pointer.import(alive, bytes_spec(4))) == "kept"
    end
  end

  test "10,000 live exports fit in 1,024 descriptors, and go with their buffers" do
    peer =
      start_peer(exec: {~c"/bin/sh", [~c"-c", ~c"ulimit -n 1024 && exec erl \"$@\"", ~c"sh"]})

    {last, limits} =
      on peer do
        buffers =
          for n <- 1..10_000,
              do: DeviceBuffer.place_on_device(<<n::32>>, Typespec.tensor({:u, 8}, {4}))

        pointers = Enum.map(buffers, &Pointer.export(&1, mode: :ipc, lease: 0))
        views = Enum.map(pointers, &Pointer.import(&1, Typespec.tensor({:u, 8}, {4})))
        {List.last(pointers), File.read!("/proc/self/limits")}
      end

    assert limits =~ ~r/open files\s+1024/
    assert DeviceBuffer.read(Pointer.import(last, bytes_spec(4))) == <<10_000::32>>
    on(peer, [buffers: nil, views: nil], do: :ok)
    on(peer, do: EXLA.Native.collect_garbage())
    eventually(fn -> segments_like(last) == [] end)
  end

  test "killing exporters and importers at random moments harms no survivor and leaves nothing" do
    seed(:sigkill)
    mailbox = Path.join(System.tmp_dir!(), unique_name())
    on_exit(fn -> File.rm(mailbox) end)

    for _ <- 1..rounds(6, 200) do
      File.rm(mailbox)

      [exporter, importer] =
        peers = Enum.map([1, 2], fn _ -> Task.async(&Peer.start/0) end) |> Task.await_many(60_000)

      on_exit(fn -> Enum.each(peers, &Peer.kill/1) end)
      witnesses = Enum.map(peers, &export_from(&1, "a"))

      Enum.each(
        peers,
        &Peer.call(&1, EXLA.Test.Churn, :start, [
          if(&1 == exporter, do: :export, else: :import),
          mailbox
        ])
      )

      eventually(fn -> Peer.call(importer, EXLA.Test.Churn, :progress, []) > 0 end)

      Process.sleep(:rand.uniform(30))
      [victim, survivor] = Enum.shuffle(peers)
      Peer.kill(victim)
      Pointer.export(bytes("sweep"), mode: :ipc, lease: 0)
      before = Peer.call(survivor, EXLA.Test.Churn, :progress, [])
      eventually(fn -> Peer.call(survivor, EXLA.Test.Churn, :progress, []) > before + 3 end)

      Peer.stop(survivor)
      assert Enum.flat_map(witnesses, &segments_like/1) == []
    end
  end

  describe "a message between connected nodes" do
    test "carries a buffer, by shared memory if it is large, and an executable" do
      [owner, user] = start_connected(2)

      on owner, user: user.node do
        small = DeviceBuffer.place_on_device("ab", Typespec.tensor({:u, 8}, {2}))

        large =
          DeviceBuffer.place_on_device(
            :binary.copy(<<1>>, 100_000),
            Typespec.tensor({:u, 8}, {100_000})
          )

        sum = Executable.compile(Graph.build([large.typespec], &Graph.op(:sum, [&1])))
        :erpc.call(user, :persistent_term, :put, [:sent, {small, large, sum}])
      end

      assert {"ab", <<100_000::32-native>>, true} ==
               (on user do
                  {small, large, sum} = :persistent_term.get(:sent)
                  view = DeviceBuffer.localize(large)
                  shared? = EXLA.Client.get_memory_statistics(:host).shared >= 100_000

                  {DeviceBuffer.read(small), DeviceBuffer.read(hd(Executable.run(sum, [large]))),
                   shared?}
                end)

      on(owner, do: DeviceBuffer.deallocate(small))

      assert_error(:remote, ~r/deallocated.*EXLA.Shared.portable/, fn ->
        on(user, do: DeviceBuffer.read(small))
      end)

      on(owner, [large: nil], do: :ok)
      on(owner, do: EXLA.Native.collect_garbage())

      assert_error(:remote, ~r/freed.*EXLA.Shared.portable/, fn ->
        on(user, do: Executable.run(sum, [large]))
      end)

      Peer.kill(owner)

      assert_error(:remote, ~r/cannot be reached.*EXLA.Shared.portable/, fn ->
        on(user, do: DeviceBuffer.read(small))
      end)
    end

    test "carries a buffer by distribution when the nodes share no memory" do
      [owner, user] = start_connected(2)
      on(user, do: :persistent_term.put(EXLA.Remote, :another_host))

      on owner, user: user.node do
        large =
          DeviceBuffer.place_on_device(
            :binary.copy(<<1>>, 100_000),
            Typespec.tensor({:u, 8}, {100_000})
          )

        :erpc.call(user, :persistent_term, :put, [:sent, large])
      end

      assert {:binary.copy(<<1>>, 100_000), 0} ==
               (on user do
                  copy = DeviceBuffer.copy_to_device(:persistent_term.get(:sent), :host)
                  {DeviceBuffer.read(copy), EXLA.Client.get_memory_statistics(:host).shared}
                end)
    end
  end
end
