defmodule EXLA.DownloadTest do
  # The build's download of wheels, in OS processes of its own, with a test double of pip.
  use ExUnit.Case, async: true

  import EXLA.Test.Helpers

  @moduletag :tmp_dir
  @wheel "tiny_plugin-1.0-py3-none-any.whl"

  setup %{tmp_dir: directory} do
    # The name of a test may have characters that a PATH cannot.
    root = Path.join(Path.dirname(directory), unique_name())
    on_exit(fn -> File.rm_rf!(root) end)
    File.mkdir_p!(Path.join(root, "bin"))
    path = &Path.join(root, &1)

    {:ok, _} = :zip.create(to_charlist(path.(@wheel)), [{~c"plugin/bin/tool", "whole"}])
    checksum = Base.encode16(:crypto.hash(:sha256, File.read!(path.(@wheel))), case: :lower)
    [machine | _] = String.split("#{:erlang.system_info(:system_architecture)}", "-")
    File.write!(path.("wheels.txt"), "tiny #{machine} tiny-plugin==1.0 #{checksum}\n")
    Enum.each(~w(wheels compiler), &File.cp!("mix/#{&1}.exs", path.("#{&1}.exs")))
    %{path: path}
  end

  defp pip(path, script) do
    File.write!(path.("bin/pip3"), """
    #!/bin/sh
    PATH=/usr/bin:/bin
    while [ "$1" != --dest ]; do shift; done
    mkdir -p "$2" && cd "$2" || exit
    whole=#{path.(@wheel)}
    #{script}
    """)

    File.chmod!(path.("bin/pip3"), 0o755)
  end

  defp build(path, code, env \\ []) do
    prepare = ~s[Mix.start(); System.put_env("PATH", "#{path.("bin")}"); ]

    env =
      [{"EXLA_CACHE_DIR", path.("cache")}, {"EXLA_WHEELS", nil}, {"EXLA_CPU_PLUGIN", nil}] ++ env

    files = Enum.flat_map(~w(wheels compiler), &["-r", path.("#{&1}.exs")])
    System.cmd("elixir", files ++ ["-e", prepare <> code], env: env, stderr_to_stdout: true)
  end

  defp install(path, env \\ []) do
    build(
      path,
      ~s[IO.write(File.read!(EXLA.Build.Wheels.install!("tiny") <> "/plugin/bin/tool"))],
      env
    )
  end

  test "a download shows pip's progress, and happens once", %{path: path} do
    pip(path, "echo 50%; cp $whole .")
    assert install(path) == {"Downloading tiny-plugin==1.0\n50%\nwhole", 0}
    assert install(path) == {"whole", 0}
  end

  test "a wrong checksum fails and installs nothing", %{path: path} do
    pip(path, "head -c 20 $whole > #{@wheel}")
    assert {message, 1} = install(path)
    assert message =~ ~r/#{@wheel} has the SHA-256 checksum \w{64}, but \w{64} is pinned/
    assert File.ls!(path.("cache/plugins")) == []
  end

  test "a build that is killed in mid-download does not harm the next", %{path: path} do
    pip(path, "head -c 20 $whole > #{@wheel}; kill -KILL $BUILD")
    killed = ~s[System.put_env("BUILD", System.pid()); EXLA.Build.Wheels.install!("tiny")]
    assert {_, 137} = build(path, killed)

    pip(path, "cp $whole .")
    assert install(path) == {"Downloading tiny-plugin==1.0\nwhole", 0}
  end

  test "builds that download at the same time all succeed", %{path: path} do
    File.mkdir!(path.("arrived"))

    pip(
      path,
      "touch #{path.("arrived")}/$$; until [ $(ls #{path.("arrived")} | wc -l) = 3 ]; do sleep 0.05; done; cp $whole ."
    )

    builds = Task.await_many(for(_ <- 1..3, do: Task.async(fn -> install(path) end)), 120_000)

    assert Enum.uniq(builds) == [{"Downloading tiny-plugin==1.0\nwhole", 0}]
    assert [_] = File.ls!(path.("cache/plugins"))
  end

  test "with no pip, the message gives the other ways, and a wheel's path works", %{path: path} do
    assert {message, 1} = install(path)
    assert message =~ ~r/pip, which is not installed.*EXLA_WHEELS.*EXLA_CPU_PLUGIN/
    assert install(path, [{"EXLA_WHEELS", path.(@wheel)}]) == {"whole", 0}
  end

  test "with no plugin for the platform and no Cargo, the messages say what to do", %{path: path} do
    compile = """
    defmodule Project do
      use Mix.Project
      def project, do: [app: :tiny, version: "1.0.0", build_path: "#{path.("build")}"]
    end

    Mix.Tasks.Compile.ExlaNative.run([])
    """

    assert {message, 1} = build(path, compile, [{"XLA_TARGET", nil}, {"MIX_BUILD_PATH", nil}])
    assert message =~ ~r/No XLA plugin is published for .*Set EXLA_CPU_PLUGIN/
    assert message =~ ~r/Cargo, which is not on the PATH.*rustup.*make dist/
  end
end
