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
    ] ++ bench_paths()
  end

  def application do
    [
      mod: {EXLA.Application, []},
      extra_applications: [:logger | NxSource.applications()] ++ bench_applications()
    ]
  end

  defp deps(:hex), do: [{:telemetry, "~> 0.4 or ~> 1.0"} | nx()] ++ ex_doc()
  defp deps(_mode), do: []

  # Bumblebee 0.7.0 asks for Nx 0.12, and works on 0.13.1.
  defp nx do
    if bench?(),
      do: [{:nx, "~> 0.13.1", override: true}, {:bumblebee, "~> 0.7.0"}],
      else: [{:nx, "~> 0.12.1 or ~> 0.13 or ~> 1.0"}]
  end

  # This is the environment of `make bench-models`, in our own project only.
  defp bench?, do: Mix.env() == :bench

  defp bench_paths,
    do:
      if(bench?(),
        do: [deps_path: "_build/bench/deps", lockfile: "_build/bench/mix.lock"],
        else: []
      )

  # Mix consolidates Nx's protocols for those applications only that it is told of.
  defp bench_applications, do: if(bench?(), do: NxSource.bumblebee!(), else: [])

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
      files:
        ~w(lib mix docs native/Cargo.* native/exla_* mix.exs) ++
          ~w(README.md CHANGELOG.md CONTRIBUTING.md LICENSE)
    ]
  end

  defp docs do
    [
      main: "readme",
      extras: ~w(README.md CHANGELOG.md CONTRIBUTING.md) ++ Path.wildcard("docs/*.{md,livemd}"),
      groups_for_extras: [
        Guides:
          ~r/tour|serving|chat|fine-tuning|quantization|python|gpus|migration|deployment|slowness/,
        Internals: ~r/architecture|formats|CONTRIBUTING/,
        Reference: ~r/docs|CHANGELOG/
      ],
      groups_for_modules: [
        Sharing: [
          EXLA.Pointer,
          EXLA.Shared,
          EXLA.Shared.Publication,
          EXLA.Shared.Ref,
          EXLA.DLPack,
          EXLA.Group,
          EXLA.Signal,
          EXLA.Barrier
        ],
        Models: [EXLA.GGUF],
        "Without Nx": [
          EXLA.BinaryBuffer,
          EXLA.DeviceBuffer,
          EXLA.Executable,
          EXLA.Graph,
          EXLA.Graph.Value,
          EXLA.Typespec
        ]
      ]
    ]
  end
end
