defmodule EXLA.CachesTest do
  # These change the application's configuration or count all of its memory.
  use EXLA.Test.NxCase, async: false

  import ExUnit.CaptureLog

  @moduletag :tmp_dir

  defp configure(key, value) do
    Application.put_env(:exla, key, value)
    on_exit(fn -> Application.delete_env(:exla, key) end)
  end

  defp adder(n), do: &Nx.add(&1, n)

  # What a newly started node does.
  defp origin(n, options) do
    :ets.delete_all_objects(EXLA.Cache)
    [event] = compilations(fn -> assert_values(EXLA.jit_apply(adder(n), [1], options), n + 1) end)
    event.origin
  end

  test "the memory cache drops the least recently used program" do
    configure(:cache_size, 2)
    for n <- [1, 2, 1, 3], do: EXLA.jit_apply(adder(n), [0])
    assert Enum.map(1..3, &EXLA.cached?(adder(&1), [0])) == [true, false, true]
  end

  describe "a large closure" do
    defp summing(numbers), do: &Nx.add(&1, Enum.sum(numbers))

    test "has a short key, which any difference changes" do
      numbers = Enum.to_list(1..20_000)
      run = &Nx.to_number(EXLA.jit_apply(summing(&1), [0]))
      :ets.delete_all_objects(EXLA.Cache)

      assert [_] = compilations(fn -> assert run.(numbers) == 200_010_000 end)
      assert [] = compilations(fn -> run.(Enum.to_list(1..20_000)) end)
      assert Task.await(Task.async(fn -> EXLA.cached?(summing(numbers), [0]) end), :infinity)
      assert run.(List.replace_at(numbers, 15_000, 0)) == 200_010_000 - 15_001
      assert :erlang.external_size(:ets.tab2list(EXLA.Cache)) < 20_000
    end

    test "beside a captured tensor leaves that an argument" do
      inner = summing(Enum.to_list(1..20_001))
      run = fn w -> Nx.to_number(EXLA.jit_apply(&Nx.multiply(inner.(&1), w), [0])) end
      assert [_] = compilations(fn -> assert run.(t(1)) == 200_030_001 end)
      assert [] = compilations(fn -> assert run.(t(2)) == 400_060_002 end)
    end
  end

  test "a deeply shared expression has one key whichever schedulers made it, and a small event" do
    holding = fn schedulers ->
      double = fn scheduler, x ->
        apply(:erlang, :process_flag, [:scheduler, min(scheduler, System.schedulers_online())])
        Nx.add(x, x)
      end

      rounds = Enum.take(Stream.cycle(schedulers), 45)
      result = Nx.Defn.debug_expr_apply(&Enum.reduce(rounds, &1, double), [Nx.s64(1)])
      fn _ -> result end
    end

    # The event is sent to this process, which would copy every path if it held the expression.
    assert [_] =
             compilations(fn ->
               for schedulers <- [[1, 2], [2, 1]],
                   do: assert_values(EXLA.jit_apply(holding.(schedulers), [Nx.s64(1)]), 2 ** 45)
             end)
  end

  test "cache: false compiles every time" do
    assert [_, _] =
             compilations(fn ->
               for _ <- 1..2, do: EXLA.jit_apply(adder(1), [0], cache: false)
             end)
  end

  test "a function that keeps recompiling is warned about once" do
    log =
      capture_log(fn ->
        for size <- 1..70, do: EXLA.jit_apply(fn x -> x end, [Nx.iota({size})])
      end)

    assert [_] =
             Regex.scan(
               ~r/has compiled anonymous fn\/1 in EXLA.CachesTest.* from s32\[31\] to s32\[32\]\) 32 times/,
               log
             )
  end

  test "a recompiled module's function is compiled again" do
    for n <- 1..2 do
      [{module, _}] =
        Code.compile_string(
          "defmodule EXLA.CachesTest.Reloaded, do: def(f(x), do: Nx.add(x, #{n}))"
        )

      assert_values(EXLA.jit_apply(Function.capture(module, :f, 1), [0]), n)
      :code.delete(module)
      :code.purge(module)
    end
  end

  describe "a function that calls another module" do
    @inner EXLA.CachesTest.Inner
    @outer EXLA.CachesTest.Outer

    setup do
      previous = Code.compiler_options(ignore_module_conflict: true)
      on_exit(fn -> Code.compiler_options(previous) end)
      define(@inner, "defn f(x), do: x + 1")
      define(@outer, "defn f(x), do: 2 * #{inspect(@inner)}.f(x)")
      %{outer: Function.capture(@outer, :f, 1)}
    end

    defp define(module, code) do
      [{^module, beam}] =
        Code.compile_string("defmodule #{inspect(module)} do import Nx.Defn; #{code} end")

      beam
    end

    test "runs that module's new code at once", %{outer: outer} do
      Nx.Defn.default_options(compiler: EXLA)
      {w, k} = {t(1), t(0)}
      captures = &(&1 |> outer.() |> Nx.multiply(w) |> Nx.add(Nx.to_number(k)))

      for n <- [1, 2, 3, 1] do
        define(@inner, "defn f(x), do: x + #{n}")

        for fun <- [outer, EXLA.jit(outer), EXLA.jit(&outer.(&1)), EXLA.jit(captures)],
            do: assert_values(fun.(10), 2 * (10 + n))
      end
    end

    @tag :tmp_dir
    test "sees a change to a file that is loaded only when it is called", context do
      %{outer: outer, tmp_dir: directory} = context
      beams = for n <- 5..7, do: {n, define(@inner, "defn f(x), do: x + #{n}")}
      Code.prepend_path(directory)
      on_exit(fn -> Code.delete_path(directory) end)

      for {n, beam} <- beams do
        File.write!(Path.join(directory, "#{@inner}.beam"), beam)
        :code.purge(@inner)
        :code.delete(@inner)
        :code.purge(@inner)
        assert_values(EXLA.jit_apply(outer, [0]), 2 * n)
      end
    end

    test "is compiled again only if its trace changed, and traced again only once", context do
      test = self()
      fun = &(send(test, :traced) && context.outer.(&1))
      run = fn -> compilations(fn -> for _ <- 1..2, do: EXLA.jit_apply(fun, [0]) end) end
      assert [_] = run.()
      assert_received :traced

      define(EXLA.CachesTest.New, "defn f(x), do: x")
      assert [] = run.()
      refute_received :traced

      define(EXLA.CachesTest.New, "defn f(x), do: -x")
      assert [] = run.()
      assert_received :traced
      refute_received :traced

      define(EXLA.CachesTest.New, "defn f(x), do: x * x")
      assert EXLA.cached?(fun, [0])
      define(@inner, "defn f(x), do: x + 2")
      refute EXLA.cached?(fun, [0])
      assert [%{change: "a module was redefined"}] = run.()
    end
  end

  test "one path gives each function its own program", %{tmp_dir: directory} do
    options = [cache: Path.join(directory, "new/folder/model")]

    assert Enum.map([1, 2, 1, 2], &origin(&1, options)) == [
             :compiled,
             :compiled,
             :loaded,
             :loaded
           ]
  end

  test "the cache directory serves every function, by program and options", %{tmp_dir: directory} do
    configure(:cache_dir, directory)

    assert [origin(1, []), origin(1, []), origin(2, []), origin(1, cache: false)] == [
             :compiled,
             :loaded,
             :compiled,
             :compiled
           ]

    assert for(
             name <- File.ls!(directory),
             do: Bitwise.band(File.stat!(Path.join(directory, name)).mode, 0o777)
           ) == [0o600, 0o600]
  end

  test "a damaged, foreign or world-writable file is compiled again and replaced", %{
    tmp_dir: directory
  } do
    configure(:cache_dir, directory)
    origin(1, [])
    [path] = Path.wildcard(Path.join(directory, "*"))
    good = File.read!(path)

    for spoil <- [
          &File.write!(&1, binary_part(good, 0, div(byte_size(good), 2))),
          &File.write!(&1, binary_part(good, 0, byte_size(good) - 100) <> <<0::800>>),
          &File.cp!("test/fixtures/executable_v1.bin", &1),
          &File.chmod!(&1, 0o666)
        ] do
      spoil.(path)
      assert [origin(1, []), origin(1, [])] == [:compiled, :loaded]
    end
  end

  test "a cache that cannot be written is a warning", %{tmp_dir: directory} do
    assert capture_log(fn -> assert origin(1, cache: directory) == :compiled end) =~
             "could not write its cache file"
  end

  test "a node has loaded the compiler's modules before it first compiles" do
    require Peer
    peer = start_peer()

    loaded_late =
      Peer.on peer do
        for {Task, pid, _, _} <- Supervisor.which_children(EXLA.Supervisor) do
          reference = Process.monitor(pid)
          receive do: ({:DOWN, ^reference, _, _, _} -> :ok)
        end

        arguments = [Nx.iota({2, 4}, type: :f32), Nx.iota({4, 4}, type: :f32)]
        before = Map.new(:code.all_loaded())
        EXLA.jit_apply(&{Nx.exp(Nx.dot(&1, &2)), Nx.Constants.pi()}, arguments)

        modules =
          Enum.flat_map([:exla, :nx, :complex, :telemetry], &Application.spec(&1, :modules))

        Enum.filter(modules, &(:erlang.module_loaded(&1) and not is_map_key(before, &1)))
      end

    assert loaded_late == []
  end

  @tag :xla
  test "nodes that fill one cache at once leave a whole file", %{tmp_dir: directory} do
    require Peer
    path = Path.join(directory, "shared")

    program =
      "func.func @main() -> tensor<ui8> {\n%x = stablehlo.constant dense<7> : tensor<ui8>\nreturn %x : tensor<ui8>\n}"

    compile =
      &Peer.on(&1, [program: program, path: path],
        do: EXLA.Executable.compile(program, cache: path).origin
      )

    Task.await_many(
      for(
        peer <- [start_peer(), start_peer(), start_peer()],
        do: Task.async(fn -> compile.(peer) end)
      ),
      60_000
    )

    assert {File.ls!(directory), compile.(start_peer())} == {["shared"], :loaded}
  end

  test "memory statistics count each device, the peak, and shared memory apart" do
    statistics = fn -> EXLA.Client.get_memory_statistics(:host) end
    collect_garbage()
    EXLA.Client.reset_peak_memory(:host)
    before = statistics.()

    x = Nx.from_binary(<<0::8_000_000>>, :u8, backend: {EXLA.Backend, device_id: 3})
    y = EXLA.jit_apply(&Nx.add(&1, &1), [x])
    assert statistics.().per_device[3] - before.per_device[3] == 2_000_000
    Nx.backend_deallocate(y)
    Nx.to_pointer(x, mode: :ipc)

    now = statistics.()
    assert now.per_device[3] == before.per_device[3]
    assert now.peak >= now.allocated + 2_000_000
    assert File.stat!(segment_path(Nx.to_pointer(x, mode: :ipc))).size in 1_000_000..now.shared
    EXLA.Client.reset_peak_memory(:host)
    assert statistics.().peak < now.peak
  end

  test "dead tensors are collected with no help" do
    EXLA.Client.reset_peak_memory(:host)
    before = EXLA.Client.get_memory_statistics(:host).allocated
    x = Nx.broadcast(1.0, {4 * 1024 * 1024})
    assert_values(Enum.reduce(1..300, x, fn _, sum -> Nx.add(sum, x) end)[0], 301.0)
    assert EXLA.Client.get_memory_statistics(:host).peak - before < 400 * 1024 * 1024
  end
end
