defmodule EXLA.CudaSignalsTest do
  # Signals, stores and loads that are queued on a GPU's stream. `Cuda.gpu_peer/0` is on a test
  # double, except under `make test-gpu`.
  use ExUnit.Case, async: true

  import EXLA.Test.Helpers
  import Peer, only: [on: 2, on: 3]

  alias EXLA.Test.Cuda
  alias EXLA.{Shared, Signal}

  # The double runs a small program on the caller's thread, and so cannot queue it.
  @count 100_003

  # `step` waits for word 0 of the pad, stores its argument, and adds 1 to word 1.
  defp start(peer \\ Cuda.gpu_peer()) do
    on Cuda.with_nx(peer), count: @count do
      {slot, pad} = {Shared.slot(Nx.template({count}, :s32), client: :cuda), Signal.new({2})}
      {ref, ramp} = {Shared.ref(slot), Nx.iota({count})}

      step = fn x, timeout ->
        body = fn ref, pad, x ->
          x = Shared.store(ref, Signal.wait(pad, [0], timeout: timeout, after: Nx.add(x, 1)))
          Nx.multiply(Signal.signal(pad, [1], op: :add, after: x), 2)
        end

        EXLA.jit_apply(body, [ref, pad, x])
      end

      first = &hd(Nx.to_list(&1))
      :ok
    end

    peer
  end

  # Loading a kernel waits for the GPU, so each must have run before a wait is queued.
  defp warm(peer, timeout) do
    on peer, timeout: timeout do
      Signal.signal(pad, [0])
      first.(Nx.negate(step.(ramp, timeout)))
      Shared.write(slot, ramp)
      Enum.each(0..1, &Signal.signal(pad, [&1], value: 0))
    end

    peer
  end

  @tag gpu_stage: :callbacks
  test "calls return before their waits end, and run in order once they do" do
    on peer = warm(start(), 60_000) do
      last = Enum.reduce(1..5, ramp, fn _, x -> step.(x, 60_000) end)
      :ok
    end

    assert on(peer, do: Signal.read(pad)) == [0, 0]
    on(peer, do: Signal.signal(pad, [0]))
    assert on(peer, do: Signal.wait(pad, [1], value: 5, timeout: 30_000)) == :ok
    assert on(peer, do: Nx.to_list(slot)) == for(n <- 0..(@count - 1), do: 16 * n + 31)
    assert on(peer, do: first.(last)) == 62
  end

  test "a round neither waits for the stream nor copies to or from the host" do
    peer = start(Cuda.double_peer())

    on peer do
      ask = &Shared.load(&1, after: Signal.wait(&2, [1], update: 0, after: &3))
      consume = EXLA.jit(&Signal.signal(&2, [0], after: Nx.negate(ask.(&1, &2, &3))))
      round = fn -> step.(ramp, 60_000) && consume.(ref, pad, ramp) end
      Signal.signal(pad, [0])
      first.(round.())

      # Each call in flight has an id, which is uploaded the first time that so many are in flight.
      Signal.signal(pad, [0], value: 0)
      queued = for _ <- 1..4, do: round.()
      Signal.signal(pad, [0])
      Enum.each(queued, first)
      first.(round.())
    end

    names = ~w(cuStreamSynchronize cuCtxSynchronize upload download host_copy)
    count = fn -> Enum.count(Cuda.log(peer), &(elem(&1, 0) in names)) end
    {before, waits} = {count.(), Cuda.calls(peer, :cuStreamWaitValue32_v2)}
    on(peer, do: (last = round.()) && :ok)
    eventually(fn -> Cuda.calls(peer, :cuStreamWaitValue32_v2) == waits + 6 end)
    assert count.() == before
    assert on(peer, do: first.(last)) == -1
  end

  @tag gpu_stage: :callbacks
  test "a timeout skips the later effects, and is raised by all that depends on the result" do
    on peer = warm(start(), 1000) do
      failed = step.(ramp, 1000)
      {derived, next} = {Nx.negate(failed), step.(failed, 1000)}
      :ok
    end

    for read <- [
          fn -> on(peer, do: first.(derived)) end,
          fn -> on(peer, do: first.(next)) end,
          fn -> on(peer, do: first.(failed)) end,
          fn -> on(peer, do: Nx.negate(failed) && :ok) end,
          fn -> on(peer, do: Nx.backend_copy(failed, {EXLA.Backend, client: :host}) && :ok) end,
          fn -> on(peer, do: Nx.backend_copy(failed, EXLA.Backend) && :ok) end,
          fn -> on(peer, do: Nx.to_pointer(failed, mode: :ipc)) end,
          fn -> on(peer, do: Nx.to_pointer(failed, mode: :local)) end,
          fn -> on(peer, do: EXLA.DLPack.export(failed)) end,
          fn -> on(peer, do: Shared.write(slot, failed)) end,
          fn -> on(peer, do: Shared.publish({Nx.reshape(failed, {1, :auto})})) end
        ],
        do: assert_error(:timeout, ~r/slot \[0\] of a signal pad timed out/, read)

    assert on(peer, do: {Signal.read(pad), first.(slot)}) == {[0, 0], 0}
    on(peer, do: Signal.signal(pad, [0]))
    assert on(peer, do: {first.(step.(ramp, 1000)), first.(slot)}) == {2, 1}
  end

  @tag gpu_stage: :callbacks
  test "a caller's death ends its waits, and its normal exit does not" do
    on peer = warm(start(), :infinity) do
      call = fn reason ->
        parent = self()

        {_, monitor} =
          spawn_monitor(fn -> send(parent, {:made, step.(ramp, :infinity)}) && exit(reason) end)

        receive(do: ({:DOWN, ^monitor, _, _, ^reason} -> :ok))
        receive(do: ({:made, result} -> result))
      end

      :ok
    end

    assert_error(:timeout, ~r/has died/, fn -> on(peer, do: first.(call.(:shutdown))) end)
    on(peer, do: (kept = call.(:normal)) && Process.sleep(100))
    on(peer, do: Signal.signal(pad, [0]))
    assert on(peer, do: {first.(kept), Signal.read(pad)}) == {2, [1, 1]}
  end

  @tag gpu_stage: :callbacks
  test "a stack, and an index and a value that a loop computes" do
    on peer = start() do
      {pads, three} = {[Signal.new({3}), Signal.new({3})], Nx.tensor(3)}
      mark = &Signal.signal(&1, [Nx.subtract(&3, 2)], value: Nx.multiply(&3, &3), after: &2)
      first.(EXLA.jit_apply(mark, [Signal.stack(pads), ramp, three]))
      first.(EXLA.jit_apply(&EXLA.Test.Signals.mark_each/2, [pad, ramp]))
    end

    assert on(peer, do: Enum.map([pad | pads], &Signal.read/1)) == [
             [10, 11],
             [0, 9, 0],
             [0, 9, 0]
           ]

    assert_raise ArgumentError, ~r/index \[7\] is out of range/, fn ->
      on(peer, do: first.(EXLA.jit_apply(mark, [Signal.stack(pads), ramp, Nx.tensor(9)])))
    end
  end

  @tag gpu_stage: :callbacks
  test "slots of any size are copied whole" do
    on peer = start() do
      through = fn count ->
        ref = Shared.ref(Shared.slot(Nx.template({count}, :u8), client: :cuda))
        x = Nx.as_type(Nx.remainder(Nx.iota({count}), 251), :u8)
        back = &Signal.signal(&2, [0], after: Shared.load(&1, after: Shared.store(&1, &3)))
        Nx.to_binary(EXLA.jit_apply(back, [ref, pad, x])) == Nx.to_binary(x)
      end

      :ok
    end

    for count <- [1, 16, 8209, 20_000_003],
        do: assert(on(peer, [count: count], do: through.(count)))
  end

  test "a failure that nobody reads is logged" do
    on start() do
      {:ok, _} = Application.ensure_all_started(:ex_unit)

      EXLA.Test.Log.await(
        "nothing read its results: a wait on slot [0]",
        fn -> EXLA.Test.Helpers.in_process(fn -> step.(ramp, 200) && :ok end) end,
        &EXLA.Native.collect_garbage/0
      )
    end
  end

  @tag gpu_stage: :callbacks
  test "a call that uses a slot after its last signal waits for its own end" do
    on peer = start() do
      last = &Shared.store(&1, Signal.wait(&2, [0], timeout: 200, after: &3))
      store = fn -> EXLA.jit_apply(last, [ref, pad, Nx.add(ramp, 7)]) && first.(slot) end
      :ok
    end

    assert_error(:timeout, ~r/timed out/, fn -> on(peer, do: store.()) end)
    assert on(peer, do: {first.(slot), Signal.signal(pad, [0]), store.()}) == {0, 0, 7}
    Cuda.real?() || assert Cuda.calls(peer, :cuStreamWaitValue32_v2) == 5
  end

  test "a call with a deadline waits, and so does any on a card that cannot queue a wait" do
    on peer = start() do
      wait = &Signal.wait(&1, [0], after: Nx.negate(&2))
      :ok
    end

    assert_error(:timeout, ~r/within its :timeout/, fn ->
      on(peer, do: EXLA.jit_apply(wait, [pad, ramp], timeout: 1000) && :ok)
    end)

    peer = start(Cuda.double_peer(without: :stream_waits))
    assert_error(:timeout, ~r/timed out/, fn -> on(peer, do: step.(ramp, 10) && :ok) end)
    on(peer, do: Signal.signal(pad, [0]) && step.(ramp, 10) && :ok)
    assert on(peer, do: {Signal.read(pad), first.(slot)}) == {[1, 1], 1}
  end

  test "what needs the host is not queued" do
    {pad, x} = {Signal.new({2}), Nx.iota({2})}
    on_host = Shared.ref(Shared.slot(x))
    signal = &Signal.signal(&1, [0], after: &2)

    queued? = fn fun, ref ->
      EXLA.to_mlir_module(fun, [ref, pad, x], target: :cuda).mlir_module =~ ~s("queued")
    end

    on_gpu = %{on_host | on_gpu?: true}
    assert queued?.(&signal.(&2, Shared.store(&1, &3)), on_gpu)
    assert queued?.(fn _, pad, x -> EXLA.Test.Signals.mark_each(pad, x) end, on_gpu)
    refute queued?.(&signal.(&2, Shared.store(&1, &3)), on_host)
    refute queued?.(fn _, pad, x -> EXLA.Test.Signals.halve(signal.(pad, x)) end, on_gpu)
    refute queued?.(fn _, pad, x -> EXLA.Test.Signals.show(signal.(pad, x)) end, on_gpu)
  end
end
