defmodule EXLA.PythonTest do
  # The Python package beside a node. python/tests has its own tests.
  use EXLA.Test.NxCase, async: true

  import Peer, only: [on: 3]

  alias EXLA.{Barrier, Shared, Signal}
  alias EXLA.Test.{Cuda, Python, Sharing}

  @moduletag timeout: 600_000

  @types [
    s8: "int8",
    s16: "int16",
    s32: "int32",
    s64: "int64",
    u8: "uint8",
    u16: "uint16",
    u32: "uint32",
    u64: "uint64",
    f8: "float8_e5m2",
    f8_e4m3fn: "float8_e4m3fn",
    f16: "float16",
    bf16: "bfloat16",
    f32: "float32",
    f64: "float64",
    c64: "complex64",
    c128: "complex128"
  ]

  setup do
    name = unique_name()
    on_exit(fn -> Shared.unpublish(name) end)
    {:ok, name: name}
  end

  defp start(name, env \\ []), do: tap(Python.start(env), &Python.run(&1, "name = '#{name}'\n0"))

  defp of_every_type do
    for {type, name} <- @types, into: %{} do
      {name, Nx.as_type(Nx.iota({2, 3}, backend: Nx.BinaryBackend), type)}
    end
  end

  # `read` gives a NumPy array of a tensor.
  defp check_and_transpose(read) do
    """
    model = exla.open(name)
    arrays = {key: #{read} for key, tensor in model.items()}
    assert all(x.dtype.name == key and (x == np.arange(6).reshape(2, 3)).all() for key, x in arrays.items())
    turned = {key: x.T for key, x in arrays.items()}
    """
  end

  defp transposed(container),
    do: Map.new(container, fn {key, x} -> {key, {x.type, Nx.to_list(Nx.transpose(x))}} end)

  test "the guide's examples run", %{name: name} do
    guide = String.replace(File.read!("docs/python.md"), "guide/", name <> "/")
    [[opening], [loader], [loop]] = Regex.scan(~r/```\w+\n(.*?)```/s, guide, capture: [1])
    python = Python.start()

    assert Python.run(python, opening <> "kernel.tolist(), version.metadata") ==
             "([[1.0, 0.0], [0.0, 1.0]], {'step': 100})"

    Shared.subscribe(name <> "/loader")
    Port.command(python, loader <> "number")
    assert_receive {:exla_shared, _, 1}
    assert {[+0.0, 1.0, 2.0], _} = Code.eval_string(loop)
    assert_receive {^python, {:data, "2"}}
  end

  test "every type goes both ways", %{name: name} do
    Shared.publish(of_every_type(), name: name)

    assert Python.run(
             start(name),
             check_and_transpose("np.asarray(tensor)") <> "exla.publish(name, turned)"
           ) == "2"

    assert Map.new(Shared.open(name), fn {key, x} -> {key, {x.type, Nx.to_list(x)}} end) ==
             transposed(of_every_type())
  end

  test "containers and metadata arrive as each language has them", %{name: name} do
    python = start(name)
    container = %{:a => {t(1), %{"b" => t(2), 3 => t(4)}}, "a" => t(5), :c => 6}

    Shared.publish(container,
      name: name,
      metadata: %URI{host: "h", port: 2 ** 70, path: [a: <<255>>]}
    )

    assert Python.run(python, """
           version = exla.fetch(name); model = version.container
           [int(np.asarray(x)) for x in (model[":a"][0], model[":a"][1]["b"], model[":a"][1][3], model["a"], model["c"])]
           """) == "[1, 2, 4, 5, 6]"

    assert Python.run(
             python,
             ~s/[version.metadata[key] for key in ("host", "port", "path", "query")]/
           ) ==
             "['h', '#{2 ** 70}', [('a', b'\\xff')], None]"

    Python.run(python, """
    mask = np.array([True, False])
    exla.publish(name, {"x": [mask, (mask,)], 1: np.float32(2)}, metadata={"loss": float("nan"), "tags": ["a", None]})
    """)

    assert {:ok, %{container: container, metadata: metadata}} = Shared.fetch(name)
    assert metadata == %{"loss" => :nan, "tags" => ["a", nil]}
    assert Enum.find(Shared.list(), &(&1.name == name)).metadata == metadata
    mask = Nx.u8([1, 0])
    assert_close(EXLA.jit_apply(& &1, [container]), %{"x" => {mask, {mask}}, "1" => t(2.0)})
  end

  test "a quantized tensor has the same value there, and keeps its blocks on the way back", %{
    name: name
  } do
    weight = Nx.sin(Nx.iota({256, 8}))
    model = Map.new([:q8_0, :q4_0, :q4_k, :q6_k], &{"#{&1}", EXLA.quantize(weight, &1)})
    Shared.publish(model, name: name)
    python = start(name)

    Python.run(
      python,
      "exla.publish(name, {key: (x, x.dense()) for key, x in exla.open(name).items()})"
    )

    for {format, {blocks, dense}} <- Shared.open(name) do
      assert "#{EXLA.Encoding.format(blocks)}" == format

      assert Enum.uniq(Enum.map([blocks, dense], &Nx.to_binary/1)) == [
               Nx.to_binary(model[format])
             ]
    end
  end

  test "a loader there feeds a loop here, until it is killed", %{name: name} do
    {slot, pad, barrier} = {Shared.slot(Nx.template({4}, :f32)), Signal.new({1}), Barrier.new(2)}
    Shared.publish(%{slot: slot, pads: Signal.stack([pad]), barrier: barrier}, name: name)
    python = start(name)

    Python.run(python, """
    import threading
    shared = exla.open(name); member = shared["barrier"].join(1)
    def feed():
        member.wait()
        for i in range(50):
            shared["slot"].write(np.full(4, i, np.float32))
            shared["pads"][0].signal(0); shared["pads"][0].wait(0, 0)
    threading.Thread(target=feed).start()
    """)

    member = Barrier.join(Barrier.to_pointer(barrier), 0)
    assert Barrier.wait(member, timeout: 10_000) == :ok

    for i <- 0..49 do
      assert Signal.wait(pad, [0], timeout: 10_000) == :ok
      assert Nx.to_number(Nx.sum(slot)) == 4 * i
      Signal.signal(pad, [0], value: 0)
    end

    Python.kill(python)
    assert Barrier.wait(member, timeout: 10_000) == {:error, :peer_down}
  end

  test "slots and pads that Python made work here", %{name: name} do
    python = start(name)

    Python.run(
      python,
      "slot, pad = exla.Slot((2,), 'int32'), exla.Signal(1)\nexla.publish(name, [slot, pad, exla.Barrier(3)])"
    )

    assert {slot, pad, %Barrier{}} = Shared.open(name)
    Shared.write(slot, t([4, 5]))
    Signal.signal(pad, [0])
    assert Python.run(python, "pad.wait(0, timeout=10)\nnp.asarray(slot).tolist()") == "[4, 5]"
  end

  test "a kill on either side loses nothing that is held, and leaves nothing", %{name: name} do
    {first, second, peer} = {start(name), start(name), start_peer()}
    Python.run(first, "exla.publish(name, np.arange(3))")
    on peer, [name: name], do: (held = Shared.open(name)) && :ok
    Python.kill(first)
    assert on(peer, [], do: Nx.to_list(held)) == [0, 1, 2]

    on peer, [name: name], do: Shared.publish(Nx.add(held, 1), name: name) && :ok
    Python.run(second, "held = np.from_dlpack(exla.open(name))\n0")
    Peer.kill(peer)
    assert Python.run(second, "held.tolist()") == "[1, 2, 3]"
    inodes = Enum.map(Sharing.links(name), &File.stat!(&1).inode)

    Python.kill(second)
    assert Shared.fetch(name) == :error
    Signal.new({1})

    left =
      for path <- Path.wildcard("/dev/shm/exla-*"),
          {:ok, stat} <- [File.stat(path)],
          do: stat.inode

    assert {inodes -- left, Sharing.links(name)} == {inodes, []}
  end

  test "a follower waits for the publisher, and prepares each version for every call", %{
    name: name
  } do
    python = start(name)
    prepare = &%{scale: Nx.multiply(Map.fetch!(&1.container, "w"), 10)}

    assert {:error, {{%EXLA.Error{reason: :timeout}, _}, _}} =
             start_supervised({Shared, name: name, timeout: 20})

    Python.run(
      python,
      "import threading\nthreading.Timer(0.2, exla.publish, [name, {'w': np.float32(1)}]).start()"
    )

    start_supervised!({Shared, name: name, prepare: prepare})
    params = Shared.newest(name)

    scale =
      Nx.Defn.compile(&Nx.multiply(&1.scale, &2), [Nx.to_template(params), t(2.0)],
        compiler: EXLA
      )

    assert Nx.to_number(scale.(params, t(2.0))) == 20

    EXLA.Test.Log.await(~s(key "w" not found), fn ->
      Python.run(python, "exla.publish(name, {'other': np.float32(2)})")
    end)

    assert Nx.to_number(scale.(params, t(2.0))) == 20
    Python.run(python, "exla.publish(name, {'w': np.float32(3)})")
    eventually(fn -> Nx.to_number(scale.(params, t(2.0))) == 60 end)
  end

  describe "on a GPU" do
    @describetag gpu_stage: :sharing

    setup %{name: name} do
      {:ok,
       peer: Cuda.gpu_peer(),
       python: start(name, if(Cuda.real?(), do: [], else: Cuda.double_env([])))}
    end

    test "every type goes both ways, and outlasts its publisher", %{
      name: name,
      peer: peer,
      python: python
    } do
      on peer, [name: name, all: of_every_type()],
        do: Shared.publish(all, name: name, client: :cuda) && :ok

      assert Python.run(python, """
             #{check_and_transpose("np.asarray(tensor.dense())")}
             exla.publish(name, turned, device="cuda:0")
             # Through a capsule, these are like any other library's tensors on the GPU.
             class Foreign:
                 def __init__(self, tensor): self.__dlpack__ = tensor.__dlpack__
             exla.publish(name, {key: Foreign(x) for key, x in exla.open(name).items()}, persist=True)
             {x.device for x in [*model.values(), *exla.open(name).values()]}
             """) == "{'cuda:0'}"

      assert Python.run(python, "np.asarray(model['int8'])") =~ "is on cuda:0"
      Python.kill(python)

      assert {[:cuda], transposed(of_every_type())} ==
               (on peer, name: name do
                  model = Shared.open(name, client: :cuda)

                  {Enum.uniq(for {_, x} <- model, do: x.data.buffer.client_name),
                   Map.new(model, fn {key, x} -> {key, {x.type, Nx.to_list(x)}} end)}
                end)
    end

    test "a slot arrives as a writable tensor that follows", %{
      name: name,
      peer: peer,
      python: python
    } do
      on peer, name: name do
        slot = Shared.slot(Nx.template({2}, :s32), client: :cuda)
        Shared.publish(%{slot: slot}, name: name) && :ok
      end

      assert Python.run(python, "slot = exla.open(name)['slot']\nslot.device") == "'cuda:0'"
      on(peer, [], do: Shared.write(slot, Nx.tensor([3, 4])))
      assert Python.run(python, "np.asarray(slot.dense()).tolist()") == "[3, 4]"
      assert Python.run(python, "slot._view.is_read_only") == "False"
    end

    @tag gpu_stage: nil
    test "a reader maps it read-only", %{name: name, peer: peer, python: python} do
      on peer, [name: name], do: Shared.publish(Nx.iota({4}), name: name, client: :cuda) && :ok
      reader = Cuda.gpu_peer()

      assert on(reader, [name: name], do: Nx.to_list(held = Shared.open(name, client: :cuda))) ==
               [0, 1, 2, 3]

      pid = Python.run(python, "held = exla.open(name)\nos.getpid()")

      access =
        &Regex.scan(~r/ (\S+) .*memfd:gpu/, File.read!("/proc/#{&1}/maps"),
          capture: :all_but_first
        )

      assert Enum.map([reader.os_pid, pid], access) == [[["r--s"]], [["r--s"]]]
    end

    @tag gpu_stage: :sharing_with_torch
    @tag :gpu
    test "every type goes both ways with PyTorch", %{name: name, peer: peer, python: python} do
      on peer, [name: name, all: of_every_type()],
        do: Shared.publish(all, name: name, client: :cuda) && :ok

      assert Python.run(python, """
             import torch
             views = {key: torch.from_dlpack(x) for key, x in exla.open(name).items()}
             assert all(x.is_cuda and x.dtype == getattr(torch, key) for key, x in views.items())
             exla.publish(name, {key: x.clone().T for key, x in views.items()}, persist=True)
             """) == "2"

      Python.kill(python)

      assert transposed(of_every_type()) ==
               (on peer, name: name do
                  Map.new(Shared.open(name, client: :cuda), fn {key, x} ->
                    {key, {x.type, Nx.to_list(x)}}
                  end)
                end)
    end
  end
end
