defmodule EXLA.AbandonedWorkTest do
  # These fill queues and suspend the cache.
  use EXLA.Test.NxCase, async: false

  import EXLA.Test.Loops, only: [start_caller: 1, kill_all: 1]
  import EXLA.Test.Observe
  import Nx.Defn
  import Peer, only: [on: 3]

  alias EXLA.Test.{Cuda, Late, Loops}
  alias EXLA.{DeviceBuffer, Executable, Graph, Shared, Signal}

  # More than the runs of one program that may be under way at once.
  defp crowd, do: 1..(System.schedulers_online() + 3)

  defp assert_timeout(fun), do: assert_error(:timeout, ~r/:timeout/, fun)

  # Had any of the endless runs gone on, the last call would wait in line for ever.
  for engine <- host_engines(), name <- Loops.all() do
    test "an endless loop (#{name}) on #{engine} stops when its caller dies or times out" do
      loop = Function.capture(Loops, unquote(name), 1)
      call = &EXLA.jit_apply(loop, [&1], [engine: unquote(engine)] ++ &2)
      assert_values(call.(0, []), 7)

      kill_all(for _ <- crowd(), do: start_caller(fn -> call.(1, []) end))
      for _ <- crowd(), do: assert_timeout(fn -> call.(1, timeout: 20) end)

      assert_values(call.(0, timeout: 600_000), 7)
      refute_received _
    end
  end

  defn counted(x, options \\ []) do
    while(x, _ <- 1..options[:rounds], do: Nx.remainder(x * 3, 1009))
  end

  @tag :xla
  test "only the loops that may be long are watched, and they give the same results" do
    for {rounds, watched?} <- [{1000, false}, {3_000_000, true}] do
      fun = &counted(&1, rounds: rounds)
      expected = Enum.reduce(1..rounds, 1, fn _, x -> rem(x * 3, 1009) end)

      [event] =
        compilations(fn -> assert_values(EXLA.jit_apply(fun, [1], engine: :xla), expected) end)

      assert Map.has_key?(event.rules, "stoppable_loop") == watched?
    end
  end

  test "a loop that was loaded from a dump can still be stopped" do
    [zero, one] = for n <- 0..1, do: EXLA.Test.Values.buffer({{:u, 8}, n})

    graph =
      Graph.build(
        [one.typespec],
        &Graph.while([&1], fn x -> x end, fn x -> Graph.op(:negate, [x]) end)
      )

    for engine <- host_engines() do
      loaded =
        graph |> Executable.compile(engine: engine) |> Executable.dump() |> Executable.load()

      assert loaded.origin == :loaded
      for _ <- crowd(), do: assert_timeout(fn -> Executable.run(loaded, [one], timeout: 20) end)
      assert [<<0>>] == loaded |> Executable.run([zero]) |> Enum.map(&DeviceBuffer.read/1)
    end
  end

  for engine <- host_engines() do
    test "a queued run on #{engine} never starts once its caller has died or timed out" do
      slot = fn -> Shared.slot(Nx.template({}, :s32)) end
      fill = &Shared.fill(&1, fn x -> Loops.scalar(x) end, [&2], [engine: unquote(engine)] ++ &3)
      [of_killed, of_late, of_patient] = [slot.(), slot.(), slot.()]

      blockers = for _ <- crowd(), do: start_caller(fn -> fill.(slot.(), 1, []) end)
      kill_all([start_caller(fn -> fill.(of_killed, 0, []) end)])
      assert_timeout(fn -> fill.(of_late, 0, timeout: 20) end)
      kill_all(blockers)
      fill.(of_patient, 0, [])

      assert Enum.map([of_killed, of_late, of_patient], &Nx.to_number/1) == [0, 0, 7]
    end

    test "a timeout on #{engine} ends a wait and a loop of callbacks, and leaves no message" do
      options = [engine: unquote(engine), timeout: 50]
      wait = &Signal.wait(&2, [0], after: &1, timeout: :infinity)
      assert_timeout(fn -> EXLA.jit_apply(wait, [1, Signal.new({1})], options) end)
      assert_timeout(fn -> EXLA.jit_apply(&ticking/1, [1], [hooks: %{tick: & &1}] ++ options) end)
      refute_received _
    end
  end

  # All eager ops go through the same check on their way out of a queue. Those of an accelerator are
  # the ones whose threads a test can hold up: with reads of results that are late.
  test "a queued eager op never starts once its caller has died" do
    peer = Cuda.cpu_plugin_peer()

    started? = fn kill? ->
      on peer, kill?: kill? do
        queue = &Loops.start_caller(&1, {EXLA.Native, :await, 1})
        [x, y] = for device <- 0..1, do: Late.place(<<1, 2, 3, 4>>, device)
        double = Late.doubler(x)
        EXLA.Client.reset_peak_memory(:cuda)

        [most, one] = for device <- 0..1, do: Late.hold(device)
        [late_x, late_y] = [double.(x), double.(y)]
        threads = 16 + 2 * EXLA.Limits.configure()

        for late <- [late_y | List.duplicate(late_x, threads - 1)],
            do: queue.(fn -> Late.read(late) end)

        caller = queue.(fn -> Nx.broadcast(EXLA.Tensors.from_buffer(y), {1024, 4096}) end)
        if kill?, do: Loops.kill_all([caller])

        # One thread is free now, so it is done with the op before it comes to this read.
        Late.release(one)
        Late.read(late_y)
        Late.release(most)
        EXLA.Client.get_memory_statistics(:cuda).peak >= 1024 * 4096
      end
    end

    assert {started?.(true), started?.(false)} == {false, true}
  end

  defn ticking(x), do: while(x, x >= 0, do: observe(x, :tick))

  @tag skip: not function_exported?(Code.ensure_loaded!(Nx), :donatable, 1)
  test "a run that times out has used up its donated arguments, and no others" do
    [given, kept] = [t(1), t(1)]
    fun = &Nx.add(Loops.scalar(&1), &2)
    donated = apply(Nx, :donatable, [given])
    run = EXLA.compile(fun, [donated, kept], timeout: 200)

    assert_timeout(fn -> run.(donated, kept) end)
    assert_raise ArgumentError, ~r/donated/, fn -> Nx.to_number(given) end
    assert_values(kept, 1)
  end

  test "a bad timeout is refused" do
    for timeout <- [-1, 1.5, :never] do
      assert_raise ArgumentError, ~r/:timeout must be/, fn ->
        EXLA.jit_apply(&Nx.negate/1, [1], timeout: timeout)
      end
    end
  end

  describe "a compilation" do
    setup do: on_exit(fn -> :sys.resume(EXLA.Cache) end)

    # With the cache suspended, a compilation cannot end.
    defp held_up(test, n), do: &(:sys.suspend(EXLA.Cache) && send(test, :traced) && Nx.add(&1, n))

    test "outlives the caller's timeout, is cached, and is reported once" do
      {fun, test, id} = {held_up(self(), 1), self(), make_ref()}
      :telemetry.attach(id, [:exla, :compilation], &__MODULE__.tell/4, test)
      on_exit(fn -> :telemetry.detach(id) end)

      assert_error(:timeout, ~r/being compiled/, fn -> EXLA.jit_apply(fun, [1], timeout: 500) end)
      assert_error(:timeout, ~r/being compiled/, fn -> EXLA.jit_apply(fun, [1], timeout: 10) end)
      :sys.resume(EXLA.Cache)

      assert_values(EXLA.jit_apply(fun, [1]), 2)
      assert_received :traced
      assert_receive {:compiled, ^fun}
      refute_received _
    end

    test "outlives a caller that is killed" do
      fun = held_up(self(), 2)
      caller = spawn(fn -> EXLA.jit_apply(fun, [1]) end)
      waiting = [current_function: {EXLA.Defn.Build, :detach, 3}, status: :waiting]
      eventually(fn -> Process.info(caller, Keyword.keys(waiting)) == waiting end)
      kill_all([caller])
      :sys.resume(EXLA.Cache)

      assert_values(EXLA.jit_apply(fun, [1]), 3)
      assert_received :traced
      refute_received :traced
    end
  end

  def tell(_event, _measurements, %{key: key}, test), do: send(test, {:compiled, key})
end
