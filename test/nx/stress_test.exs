defmodule EXLA.StressTest do
  use EXLA.Test.NxCase, async: false

  alias EXLA.Test.MixedLoad

  # Runs the load on a node that is paused now and then. This node must be able to share meanwhile.
  defp load_with_pauses(peer, milliseconds) do
    load = Task.async(fn -> Peer.call(peer, MixedLoad, :run, [1000, milliseconds]) end)
    pause_until_done(peer, load, 0)
  end

  defp pause_until_done(peer, load, pauses) do
    EXLA.Test.Sharing.while_paused(peer, fn ->
      name = unique_name()
      handle = EXLA.Shared.publish(t([pauses]), name: name)
      pointer = Nx.to_pointer(Nx.add(EXLA.Shared.open(name), 1), mode: :ipc)
      assert_values(Nx.from_pointer(EXLA.Backend, pointer, :s32, {1}), [pauses + 1])
      EXLA.Shared.release(handle)
      Process.sleep(:rand.uniform(200))
    end)

    case Task.yield(load, :rand.uniform(2000)) do
      {:ok, outcome} -> Map.put(outcome, :pauses, pauses + 1)
      nil -> pause_until_done(peer, load, pauses + 1)
    end
  end

  test "1,000 processes share tensors through kills, deadlines and pauses, and all memory comes back" do
    seed(:pauses)
    peer = start_peer()
    assert %{failures: []} = load = load_with_pauses(peer, rounds(4_000, 60_000))
    assert load.steps > 1000 and load.killed > 0 and load.timeouts > 0
    assert %{allocated: 0, shared: 0} = Peer.call(peer, MixedLoad, :resources, [])
  end

  @tag :soak
  @tag timeout: :infinity
  test "ten rounds of that leave every resource flat" do
    seed(:pauses)

    # The BEAM's cache of freed segments would move resident memory by a tenth from round to round.
    peer = start_peer(args: ~w(+MMmcs 0))
    seconds = String.to_integer(System.get_env("EXLA_SOAK_SECONDS", "600"))

    [_, _, warm | later] =
      for round <- 1..10 do
        assert %{failures: []} = load = load_with_pauses(peer, 100 * seconds)

        IO.inspect(Map.merge(load, Peer.call(peer, MixedLoad, :resources, [])),
          label: "round #{round}",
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
