Code.require_file("../examples/support/peer.exs", __DIR__)

Application.put_env(:exla, :add_backend_on_inspect, false)

# `:device` is the CPU plugin treated as an accelerator: its memory is opaque and XLA runs every op.
# Under `make test-gpu` it is a real one.
device =
  if EXLA.Test.Cuda.real?(),
    do: [platform: :cuda],
    else: [platform: :pjrt_plugin, plugin_path: EXLA.Client.Config.fetch!(:host).plugin]

Application.put_env(:exla, :default_client, :host)

Application.put_env(:exla, :clients,
  host: [device_count: 4],
  other_host: [device_count: 1],
  device: device
)

exclude = [
  gpu: not EXLA.Test.Cuda.real?(),
  no_driver: File.exists?("/proc/driver/nvidia") or EXLA.Test.Cuda.real?(),
  root: File.stat!("/proc/self").uid != 0,
  cuda_plugin: true,
  soak: true
]

ExUnit.start(
  timeout: if(System.get_env("EXLA_TEST_LONG"), do: :infinity, else: 300_000),
  assert_receive_timeout: 10_000,
  exclude: for({tag, true} <- exclude, do: tag)
)
