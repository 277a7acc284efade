Code.require_file("../examples/support/peer.exs", __DIR__)

# The host then has no plugin, and `:device` still serves as the reference.
no_plugin? = System.get_env("EXLA_TEST_ENGINE") == "no_plugin"
if no_plugin?, do: System.put_env("EXLA_CPU_PLUGIN", "/no/such/plugin.so")

exclude = [
  xla: no_plugin?,
  gpu: not EXLA.Test.Cuda.real?(),
  no_driver: File.exists?("/proc/driver/nvidia") or EXLA.Test.Cuda.real?(),
  root: File.stat!("/proc/self").uid != 0,
  cuda_plugin: true,
  soak: true
]

ExUnit.start(
  timeout: if(System.get_env("EXLA_TEST_LONG"), do: :infinity, else: 300_000),
  assert_receive_timeout: 10_000,
  formatters: [ExUnit.CLIFormatter, EXLA.Test.Recap],
  exclude: for({tag, true} <- exclude, do: tag)
)
