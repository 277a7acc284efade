defmodule EXLA.Build.Wheels do
  @moduledoc false
  # PJRT plugins are published as Python wheels. This gets the pinned ones into a per-user cache.

  @pins Path.join(__DIR__, "wheels.txt")

  @doc "Whether wheels are pinned for `target` on this machine."
  @spec available?(String.t()) :: boolean
  def available?(target), do: pins(target) != []

  @doc "Returns a directory with the wheels of `target` unpacked, fetching them if need be."
  @spec install!(String.t()) :: Path.t()
  def install!(target) do
    pins = pins(target)
    digest = pins |> Enum.map(&elem(&1, 1)) |> sha256() |> binary_part(0, 12)
    directory = Path.join([cache(), "plugins", "#{target}-#{digest}"])
    unless File.dir?(directory), do: unpack!(pins, directory)
    directory
  end

  defp cache do
    System.get_env("EXLA_CACHE_DIR") ||
      Path.join(System.get_env("XDG_CACHE_HOME") || Path.expand("~/.cache"), "exla")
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
  defp unpack!(pins, directory) do
    remove_abandoned(directory)
    staging = "#{directory}.partial-#{Base.encode16(:crypto.strong_rand_bytes(6))}"

    try do
      File.mkdir_p!(Path.join(staging, "root"))

      for {requirement, checksum} <- pins do
        wheel = local_wheel(requirement) || download!(requirement, staging)
        verify!(wheel, checksum)
        {:ok, _} = :zip.unzip(to_charlist(wheel), cwd: to_charlist(Path.join(staging, "root")))
      end

      for tool <- Path.wildcard(Path.join(staging, "root/**/bin/*")), do: File.chmod!(tool, 0o755)
      File.rename(Path.join(staging, "root"), directory)
      File.dir?(directory) || Mix.raise("could not create #{directory}")
    after
      File.rm_rf(staging)
    end
  end

  defp remove_abandoned(directory) do
    for path <- Path.wildcard(directory <> ".partial-*"),
        {:ok, %{mtime: changed}} <- [File.stat(path, time: :posix)],
        System.os_time(:second) - changed > 86_400,
        do: File.rm_rf(path)
  end

  defp local_wheel(requirement) do
    if path = System.get_env("EXLA_WHEELS") do
      prefix = requirement |> String.replace("-", "_") |> String.replace("==", "-")
      wheels = if File.dir?(path), do: Path.wildcard(Path.join(path, "*.whl")), else: [path]

      Enum.find(wheels, &(File.regular?(&1) and String.starts_with?(Path.basename(&1), prefix))) ||
        Mix.raise("EXLA_WHEELS is #{path}, but there is no #{prefix}-*.whl there")
    end
  end

  defp download!(requirement, staging) do
    Mix.shell().info("Downloading #{requirement}")
    into = Path.join(staging, requirement)
    {program, prefix} = pip!()
    arguments = ~w(download --no-deps --only-binary=:all: --progress-bar=on --dest) ++ [into]

    with {_, 0} <- System.cmd(program, prefix ++ arguments ++ [requirement], into: IO.stream()),
         [wheel] <- File.ls!(into) do
      Path.join(into, wheel)
    else
      _ -> Mix.raise("pip could not download #{requirement}. #{alternatives()}")
    end
  end

  defp pip! do
    python = System.find_executable("python3")

    cond do
      pip = System.find_executable("pip3") || System.find_executable("pip") ->
        {pip, []}

      python && match?({_, 0}, System.cmd(python, ~w(-m pip -V), stderr_to_stdout: true)) ->
        {python, ~w(-m pip)}

      true ->
        Mix.raise(
          "EXLA downloads XLA with pip, which is not installed. Install it (Debian: python3-pip). #{alternatives()}"
        )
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
