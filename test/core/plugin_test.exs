defmodule EXLA.PluginTest do
  # Starting clients, each time in a fresh node, since some of this would end a careless one.
  use ExUnit.Case, async: true

  import EXLA.Test.Helpers
  import Peer, only: [on: 2, on: 3]

  @moduletag :tmp_dir

  defp start(peer, options) do
    on peer, options: options do
      Application.put_env(:exla, :clients, mine: options)
      EXLA.Client.fetch!(:mine)
    end
  end

  defp cpu_plugin, do: Application.app_dir(:exla, "priv/xla_cpu_pjrt.so")

  test "a missing or damaged plugin is an error that names it", %{tmp_dir: directory} do
    peer = start_peer()
    plugin = cpu_plugin()
    path = &Path.join(directory, &1)
    File.write!(path.("text.so"), "not a library")
    File.write!(path.("short.so"), File.open!(plugin, &IO.binread(&1, 1_000_000)))

    File.cp!(plugin, path.("zeroed.so"))

    File.open!(
      path.("zeroed.so"),
      [:read, :write],
      &:file.pwrite(&1, 60_000_000, :binary.copy(<<0>>, 100_000_000))
    )

    for {file, cause} <- [
          {path.("none.so"), ~r/no PJRT plugin at .*none.so/},
          {path.("text.so"), ~r/not a shared library/},
          {path.("short.so"), ~r/truncated to 1000000 of/},
          {path.("zeroed.so"), ~r/crashed in a trial run/},
          {Application.app_dir(:exla, "priv/libexla_nif.so"), ~r/GetPjrtApi/}
        ] do
      assert_error(:plugin, cause, fn ->
        start(peer, platform: :pjrt_plugin, plugin_path: file)
      end)
    end

    File.rm!(path.("zeroed.so"))
    assert %{device_count: 3} = start(peer, device_count: 3)
  end

  @tag :xla
  test "an unknown flag in XLA_FLAGS is an error, and a known one is used" do
    peer = start_peer(env: [XLA_FLAGS: "--xla_no_such_flag"])
    assert_error(:plugin, ~r/XLA_FLAGS.*xla_no_such_flag/, fn -> start(peer, []) end)

    assert %{device_count: 5} =
             start(start_peer(env: [XLA_FLAGS: "--xla_force_host_platform_device_count=5"]), [])
  end

  test "the host loads no plugin until XLA is needed, and without one says how to get it" do
    run = fn peer, engine ->
      on peer, engine: engine do
        scalar = EXLA.Typespec.tensor({:u, 8}, {})
        graph = EXLA.Graph.build([scalar], &EXLA.Graph.op(:add, [&1, &1]))
        x = EXLA.DeviceBuffer.place_on_device(<<4>>, scalar, :host, 0, shared: true)
        [y] = graph |> EXLA.Executable.compile(engine: engine) |> EXLA.Executable.run([x])
        {EXLA.DeviceBuffer.read(y), File.read!("/proc/self/maps") =~ "xla_cpu_pjrt"}
      end
    end

    installed = start_peer(env: [EXLA_CPU_PLUGIN: cpu_plugin()])
    assert {run.(installed, :auto), run.(installed, :xla)} == {{<<8>>, false}, {<<8>>, true}}

    bare = start_peer(env: [EXLA_CPU_PLUGIN: "/no/such/plugin.so"])
    assert run.(bare, :auto) == {<<8>>, false}
    assert_error(:plugin, ~r/needs XLA.*EXLA_CPU_PLUGIN/, fn -> run.(bare, :xla) end)
  end

  test "a plugin's variable that is empty is unset" do
    assert [cpu_plugin(), Application.app_dir(:exla, "priv/cuda")] ==
             (on start_peer() do
                System.put_env(%{"EXLA_CPU_PLUGIN" => "", "EXLA_CUDA_PLUGIN" => ""})
                [host, cuda] = for name <- [:host, :cuda], do: EXLA.Client.Config.fetch!(name)
                [host.plugin, hd(String.split(cuda.plugin, "/jax_plugins"))]
              end)
  end

  test "a wrong configuration is an error that names the option" do
    peer = start_peer()

    assert_raise ArgumentError, ~r/needs a :plugin_path/, fn ->
      start(peer, platform: :pjrt_plugin)
    end

    assert_raise ArgumentError, ~r/only :host and :cuda are built in/, fn ->
      start(peer, platform: :tpu)
    end

    assert_raise ArgumentError, ~r/:device_count must be from 1/, fn ->
      start(peer, device_count: 0)
    end

    assert_raise ArgumentError, ~r/got device 9/, fn -> start(peer, default_device_id: 9) end
    assert_raise ArgumentError, ~r/unknown keys \[:devices\]/, fn -> start(peer, devices: 2) end
  end

  test "the default is the first preferred client that is installed" do
    name =
      on start_peer() do
        Application.delete_env(:exla, :default_client)
        Application.put_env(:exla, :clients, gone: [plugin_path: "/no/such.so"], spare: [])
        Application.put_env(:exla, :preferred_clients, [:gone, :rocm, :spare, :host])
        EXLA.Client.default_name()
      end

    assert name == :spare
  end
end
