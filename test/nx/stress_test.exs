defmodule EXLA.StressTest do
  use EXLA.Test.NxCase, async: false

  alias EXLA.Test.MixedLoad

  test "1,000 processes share tensors while others are killed, and all memory comes back" do
    peer = start_peer()

    assert %{failures: [], steps: steps, killed: killed} =
             Peer.call(peer, MixedLoad, :run, [1000, rounds(4_000, 60_000)])

    assert steps > 1000 and killed > 0
    assert %{allocated: 0, shared: 0} = Peer.call(peer, MixedLoad, :resources, [])
  end

  @tag :soak
  @tag timeout: :infinity
  test "ten minutes of that leave every resource flat" do
    peer = start_peer()

    [_, _, warm | later] =
      for minute <- 1..10 do
        assert %{failures: []} = load = Peer.call(peer, MixedLoad, :run, [1000, 60_000])

        IO.inspect(Map.merge(load, Peer.call(peer, MixedLoad, :resources, [])),
          label: "minute #{minute}",
          width: 200
        )
      end

    last = List.last(later)

    assert Map.take(last, [:allocated, :shared, :descriptors, :atoms]) ==
             Map.take(warm, [:allocated, :shared, :descriptors, :atoms])

    for key <- [:resident_mib, :threads, :mappings],
        do: assert(last[key] <= 1.1 * warm[key], "#{key} grew")
  end

  test "a tensor whose struct was edited raises instead of reading out of bounds" do
    x = Nx.iota({4})

    for edited <- [
          %{x | shape: {400}},
          %{x | shape: {2 ** 62}},
          %{x | type: {:f, 64}},
          put_in(x.data.buffer.ref, make_ref())
        ],
        use <- [
          &Nx.to_binary/1,
          &Nx.negate/1,
          &EXLA.jit_apply(fn x -> Nx.negate(x) end, [&1]),
          &EXLA.Shared.publish/1
        ] do
      assert catch_error(use.(edited)).__struct__ in [ArgumentError, EXLA.Error]
    end
  end

  test "the data-parallel example matches one node's result on 2 and on 4" do
    assert ExUnit.CaptureIO.capture_io(fn -> Code.eval_file("examples/data_parallel.exs") end) =~
             ~r/2 nodes.*4 nodes/s
  end
end
