defmodule Mix.Tasks.Compile.ExlaNative do
  @moduledoc false
  # Fills priv with the NIF, its two programs and the plugins, so that a release needs nothing else.

  use Mix.Task.Compiler

  import Bitwise

  alias EXLA.Build.Wheels

  @root Path.expand("..", __DIR__)

  @impl true
  def run(_arguments) do
    Mix.ensure_application!(:crypto)
    priv = Path.join(Mix.Project.app_path(), "priv")
    File.mkdir_p!(priv)

    Wheels.protect_cache()
    install_plugins(priv)
    built = native_directory()
    library = if :os.type() == {:unix, :darwin}, do: "libexla_nif.dylib", else: "libexla_nif.so"
    install(Path.join(built, library), Path.join(priv, "libexla_nif.so"))

    for name <- ~w(exla_probe exla_keeper),
        do: install(Path.join(built, name), Path.join(priv, name))

    Wheels.protect(priv)
    {:noop, []}
  end

  defp native_directory do
    prebuilt = Path.join(@root, "prebuilt")
    if File.dir?(prebuilt), do: prebuilt, else: build()
  end

  defp build do
    cargo =
      System.find_executable("cargo") ||
        Mix.raise(
          "EXLA is built with Cargo, which is not on the PATH. Install Rust from https://rustup.rs, or use the tarball from `make dist`, which needs none"
        )

    target = Path.expand(Wheels.env("CARGO_TARGET_DIR") || Path.join(@root, "native/target"))
    release = Path.join(target, "release")
    first? = not File.exists?(Path.join(release, "exla_probe"))
    notice = ["Building EXLA's native code, which takes a few minutes"]
    # Cargo ends at once if it has nothing to do.
    {:ok, timer} = :timer.apply_after(if(first?, do: 0, else: 5000), Mix.shell(), :info, notice)

    arguments =
      ~w(build --release --locked --target-dir) ++
        [target | if(first?, do: [], else: ["--quiet"])]

    result = System.cmd(cargo, arguments, cd: Path.join(@root, "native"))
    :timer.cancel(timer)

    case result do
      {_, 0} -> release
      _ -> Mix.raise("Cargo could not build EXLA's native code; see its messages above")
    end
  end

  defp install_plugins(priv) do
    case Wheels.env("XLA_TARGET") || "cpu" do
      "none" ->
        for name <- ~w(xla_cpu_pjrt.so cuda), do: File.rm_rf!(Path.join(priv, name))

      "cpu" ->
        install_cpu(priv)

      "cuda" <> major = target when major in ["12", "13"] ->
        install_cpu(priv)
        install_cuda(target, priv)

      other ->
        Mix.raise("XLA_TARGET must be none, cpu, cuda12 or cuda13, got: #{inspect(other)}")
    end
  end

  defp install_cpu(priv) do
    if plugin = cpu_plugin(), do: install(plugin, Path.join(priv, "xla_cpu_pjrt.so"))
  end

  defp cpu_plugin do
    cond do
      path = Wheels.env("EXLA_CPU_PLUGIN") ->
        if File.regular?(path),
          do: path,
          else: Mix.raise("EXLA_CPU_PLUGIN is #{path}, which is not a file")

      Wheels.available?("cpu") ->
        case Wheels.install("cpu") do
          {:ok, directory} -> Path.join(directory, "xla_plugins/xla_cpu_pjrt/xla_cpu_pjrt.so")
          {:error, message} -> go_without(message)
        end

      true ->
        go_without(
          "No XLA plugin is published for #{:erlang.system_info(:system_architecture)}. Set EXLA_CPU_PLUGIN to a PJRT CPU plugin that you built."
        )
    end
  end

  defp go_without(reason) do
    Mix.shell().error(
      "#{reason}\nThe build goes on with no CPU plugin, and only what needs XLA will raise."
    )

    nil
  end

  defp install_cuda(target, priv) do
    Wheels.available?(target) ||
      Mix.raise(
        "#{target} is installed only on x86-64 Linux. Unset XLA_TARGET, and set EXLA_CUDA_PLUGIN to a plugin of your own at run time"
      )

    {source, cuda} = {Wheels.install!(target), Path.join(priv, "cuda")}
    unless File.dir?(Path.join(cuda, "jax_plugins/xla_#{target}")), do: File.rm_rf!(cuda)

    for path <- Path.wildcard(Path.join(source, "{jax_plugins,nvidia}/**")),
        File.regular?(path) do
      install(path, Path.join(cuda, Path.relative_to(path, source)))
    end
  end

  # The file is replaced, never rewritten, since a running VM may have it mapped. A link would share
  # the mode of its source, so a source that others can write to is copied.
  defp install(source, target) do
    original = File.stat!(source)
    wanted = %{stamp(original) | mode: original.mode &&& 0o755}

    if with({:ok, stat} <- File.stat(target), do: stamp(stat)) != wanted do
      staged = "#{target}.#{System.pid()}"
      File.mkdir_p!(Path.dirname(target))
      linkable? = File.lstat!(source).type != :symlink and stamp(original) == wanted

      unless linkable? and File.ln(source, staged) == :ok do
        File.copy!(source, staged)
        File.write_stat!(staged, %{File.stat!(staged) | mtime: wanted.mtime, mode: wanted.mode})
      end

      File.rename!(staged, target)
    end
  end

  defp stamp(stat), do: %{size: stat.size, mtime: stat.mtime, mode: stat.mode &&& 0o7777}
end
