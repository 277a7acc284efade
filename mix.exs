for file <- ~w(nx_source wheels compiler), do: Code.require_file("mix/#{file}.exs", __DIR__)

defmodule EXLA.MixProject do
  use Mix.Project

  alias EXLA.Build.NxSource

  def project do
    [
      app: :exla,
      version: "0.13.1",
      elixir: "~> 1.17",
      description: "An Nx backend and compiler on XLA that shares tensors between nodes",
      compilers: [:exla_native | Mix.compilers()],
      build_path: Path.join("_build", NxSource.label()),
      elixirc_paths:
        layers("lib") ++ if(Mix.env() == :test, do: layers("test/support"), else: []),
      consolidate_protocols: Mix.env() != :test,
      test_paths: ["test"],
      test_load_filters: [&test_file?/1],
      test_ignore_filters: [&(not test_file?(&1))],
      deps: deps(NxSource.mode()),
      aliases: ["hex.build": &hex_task("build", &1), "hex.publish": &hex_task("publish", &1)],
      package: package(),
      docs: docs()
    ]
  end

  def application do
    [
      mod: {EXLA.Application, []},
      extra_applications: [:logger | NxSource.applications()]
    ]
  end

  defp deps(:hex), do: [{:nx, "~> 0.13 or ~> 1.0"}, {:telemetry, "~> 0.4 or ~> 1.0"}] ++ ex_doc()
  defp deps(_mode), do: []

  defp ex_doc, do: if(Mix.env() == :docs, do: [{:ex_doc, "~> 0.34", runtime: false}], else: [])

  defp layers(root) do
    for layer <- ~w(core nx), layer == "core" or NxSource.mode() != :none, do: "#{root}/#{layer}"
  end

  defp test_file?(path) do
    String.ends_with?(path, "_test.exs") and String.contains?(path, layers("test"))
  end

  # In another mode, the package would silently lose its requirement on Nx.
  defp hex_task(task, arguments) do
    NxSource.mode() == :hex || Mix.raise("mix hex.#{task} needs EXLA_NX=hex")
    Mix.Task.run("hex.#{task}", arguments)
  end

  defp package do
    [
      name: "exla_pjrt",
      licenses: ["Apache-2.0"],
      links: %{"Nx" => "https://github.com/elixir-nx/nx"},
      files: ~w(lib mix docs/*.md native/Cargo.* native/exla_* mix.exs README.md LICENSE)
    ]
  end

  defp docs do
    [
      main: "readme",
      extras: ["README.md" | Path.wildcard("docs/*.{md,livemd}")],
      assets: %{"docs/images" => "images"},
      groups_for_modules: [
        Sharing: [EXLA.Pointer, EXLA.Shared, EXLA.Signal, EXLA.Barrier],
        "Without Nx": [EXLA.DeviceBuffer, EXLA.Executable, EXLA.Graph, EXLA.Typespec]
      ]
    ]
  end
end
