defmodule EXLA.Application do
  @moduledoc false

  use Application

  @used_in_compiling ~w(EXLA. Nx.Defn Nx.Container Nx.LazyContainer Nx.Constants Nx.Tensor Complex :telemetry)

  @impl true
  def start(_type, _arguments) do
    EXLA.Limits.configure()
    # This removes the shared memory that killed nodes of this user left behind.
    EXLA.Native.call!(&EXLA.NIF.reclaim/1)

    offer_compiler()

    children = [
      EXLA.Cache,
      EXLA.CodeVersion,
      EXLA.QueuedRuns,
      EXLA.Subscriptions,
      {Registry, keys: :unique, name: EXLA.Followers},
      {Task, &load_compiler/0}
    ]

    collector = if EXLA.Limits.boolean!(:collect_garbage, true), do: [EXLA.Collector], else: []

    Supervisor.start_link(children ++ collector,
      strategy: :one_for_one,
      name: EXLA.Supervisor,
      max_restarts: 100
    )
  end

  @impl true
  def stop(_state) do
    with {:ok, options} <- Application.fetch_env(:nx, :default_defn_options) do
      Application.put_env(:nx, :default_defn_options, options -- [compiler: EXLA.DefaultCompiler])
    end
  end

  # Loaded one by one as they are called, these modules would double a model's first compilation,
  # since each load also makes the caller collect its whole heap.
  defp load_compiler do
    apps = [:exla, :nx, :complex, :telemetry]
    modules = for app <- apps, module <- Application.spec(app, :modules) || [], do: module
    is_used? = &String.starts_with?(inspect(&1), @used_in_compiling)
    :code.ensure_modules_loaded([Exception, :timer | Enum.filter(modules, is_used?)])
  end

  # A build without Nx has neither the module nor the setting.
  defp offer_compiler do
    with true <- Code.ensure_loaded?(EXLA.DefaultCompiler),
         {:ok, options} <- Application.fetch_env(:nx, :default_defn_options) do
      options = Keyword.put_new(options, :compiler, EXLA.DefaultCompiler)
      Application.put_env(:nx, :default_defn_options, options)
    end
  end
end
