defmodule EXLA.Build.Wheels do
  @moduledoc false
  # PJRT plugins are published as Python wheels. This gets the pinned ones into a per-user cache.

  import Bitwise

  @pins Path.join(__DIR__, "wheels.txt")

  @doc "Whether wheels are pinned for `target` on this machine."
  @spec available?(String.t()) :: boolean
  def available?(target), do: pins(target) != []

  @doc """
  Returns a directory with the wheels of `target` unpacked, fetching them if need be.

  The error says why pip could not get them. A wheel that is wrong, or not where the user said, raises.
  """
  @spec install(String.t()) :: {:ok, Path.t()} | {:error, String.t()}
  def install(target) do
    pins = pins(target)
    digest = pins |> Enum.map(&elem(&1, 1)) |> sha256() |> binary_part(0, 12)
    directory = Path.join([cache(), "plugins", "#{target}-#{digest}"])

    with :ok <- if(File.dir?(directory), do: :ok, else: unpack(pins, directory)),
         do: {:ok, directory}
  end

  @doc "Like `install/1`, but raises if the wheels cannot be had."
  @spec install!(String.t()) :: Path.t()
  def install!(target) do
    case install(target) do
      {:ok, directory} -> directory
      {:error, message} -> Mix.raise(message)
    end
  end

  @doc "Mends what earlier versions left in the cache, which had the modes that the wheels gave."
  @spec protect_cache() :: :ok
  def protect_cache, do: protect(Path.join(cache(), "plugins"))

  @doc """
  Lets only the owner write to `path` and to all below it. Anyone else who could write to a plugin
  could put code into the node that loads it.
  """
  @spec protect(Path.t()) :: :ok
  def protect(path) do
    walk(path, fn path, %{mode: mode} ->
      if (mode &&& 0o7022) != 0 and File.chmod(path, mode &&& 0o755) == {:error, :eperm},
        do: Mix.shell().error("Other users can write to #{path}. Have its owner run chmod go-w")
    end)
  end

  @doc "A variable of the environment. One that is empty, as Docker and CI often leave them, is unset."
  @spec env(String.t()) :: String.t() | nil
  def env(name), do: with("" <- System.get_env(name), do: nil)

  # Links are not followed, and another build may remove its files meanwhile.
  defp walk(path, fun) do
    with {:ok, %{type: type} = stat} when type != :symlink <- File.lstat(path),
         _ = fun.(path, stat),
         {:ok, names} <- File.ls(path),
         do: Enum.each(names, &walk(Path.join(path, &1), fun))

    :ok
  end

  defp cache do
    env("EXLA_CACHE_DIR") ||
      Path.join(env("XDG_CACHE_HOME") || Path.expand("~/.cache"), "exla")
  end

  defp pins(target) do
    system = to_string(:erlang.system_info(:system_architecture))

    for line <- File.stream!(@pins),
        [^target, machine, requirement, checksum] <- [String.split(line)],
        String.starts_with?(system, machine <> "-") and system =~ "linux" and
          not (system =~ "musl"),
        do: {requirement, checksum}
  end

  # The directory appears in one step, so an interrupted or concurrent build never sees half of it.
  defp unpack(pins, directory) do
    remove_abandoned(directory)
    staging = "#{directory}.partial-#{Base.encode16(:crypto.strong_rand_bytes(6))}"
    root = Path.join(staging, "root")

    try do
      # Nobody else may reach the files while they still have the wheel's modes.
      File.mkdir_p!(staging)
      File.chmod!(staging, 0o700)
      File.mkdir!(root)

      with :ok <- unzip_all(pins, staging, root) do
        walk(root, &File.chmod!(&1, mode(&1, &2)))
        File.rename(root, directory)
        if File.dir?(directory), do: :ok, else: Mix.raise("could not create #{directory}")
      end
    after
      File.rm_rf(staging)
    end
  end

  defp unzip_all([], _staging, _root), do: :ok

  defp unzip_all([{requirement, checksum} | pins], staging, root) do
    with {:ok, wheel} <- local_wheel(requirement) || download(requirement, staging) do
      verify!(wheel, checksum)
      {:ok, _} = :zip.unzip(to_charlist(wheel), cwd: to_charlist(root))
      unzip_all(pins, staging, root)
    end
  end

  defp mode(path, stat) do
    if stat.type == :directory or Path.basename(Path.dirname(path)) == "bin",
      do: 0o755,
      else: 0o644
  end

  defp remove_abandoned(directory) do
    for path <- Path.wildcard(directory <> ".partial-*"),
        {:ok, %{mtime: changed}} <- [File.stat(path, time: :posix)],
        System.os_time(:second) - changed > 86_400,
        do: File.rm_rf(path)
  end

  defp local_wheel(requirement) do
    if path = env("EXLA_WHEELS") do
      prefix = requirement |> String.replace("-", "_") |> String.replace("==", "-")
      wheels = if File.dir?(path), do: Path.wildcard(Path.join(path, "*.whl")), else: [path]

      case Enum.find(
             wheels,
             &(File.regular?(&1) and String.starts_with?(Path.basename(&1), prefix))
           ) do
        nil -> Mix.raise("EXLA_WHEELS is #{path}, but there is no #{prefix}-*.whl there")
        wheel -> {:ok, wheel}
      end
    end
  end

  defp download(requirement, staging) do
    into = Path.join(staging, requirement)
    arguments = ~w(download --no-deps --only-binary=:all: --progress-bar=on --dest) ++ [into]

    with {:ok, program, prefix} <- pip() do
      Mix.shell().info("Downloading #{requirement}")

      with {_, 0} <- System.cmd(program, prefix ++ arguments ++ [requirement], into: IO.stream()),
           {:ok, [wheel]} <- File.ls(into) do
        {:ok, Path.join(into, wheel)}
      else
        _ -> {:error, "pip could not download #{requirement}. #{alternatives()}"}
      end
    end
  end

  defp pip do
    python = System.find_executable("python3")

    cond do
      pip = System.find_executable("pip3") || System.find_executable("pip") ->
        {:ok, pip, []}

      python && match?({_, 0}, System.cmd(python, ~w(-m pip -V), stderr_to_stdout: true)) ->
        {:ok, python, ~w(-m pip)}

      true ->
        {:error,
         "EXLA downloads XLA with pip, which is not installed. Install it (Debian: python3-pip). #{alternatives()}"}
    end
  end

  defp alternatives do
    "To build offline, set EXLA_WHEELS to a wheel or a folder of wheels. " <>
      "To bring your own plugin, set EXLA_CPU_PLUGIN to its path."
  end

  defp verify!(wheel, expected) do
    actual = wheel |> File.stream!(1_048_576) |> sha256()

    actual == expected ||
      Mix.raise(
        "#{Path.basename(wheel)} has the SHA-256 checksum #{actual}, but #{expected} is pinned"
      )
  end

  defp sha256(chunks) do
    chunks
    |> Enum.reduce(:crypto.hash_init(:sha256), &:crypto.hash_update(&2, &1))
    |> :crypto.hash_final()
    |> Base.encode16(case: :lower)
  end
end
