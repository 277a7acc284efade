defmodule EXLA.Client do
  @moduledoc """
  A plugin's devices, under a name.

  Clients are configured, and start when they are first used:

      config :exla, :clients,
        host: [platform: :host, device_count: 4],
        cuda: [platform: :cuda, memory_fraction: 0.5]

  `:host` and `:cuda` exist without any configuration. [Configuration](configuration.md) lists the
  options.
  """

  require Logger

  alias EXLA.Client.Config
  alias EXLA.{Native, NIF}

  @enforce_keys [:ref, :name, :platform, :device_count, :default_device_id, :automatic_transfers]
  defstruct @enforce_keys

  @type t :: %__MODULE__{
          ref: reference,
          name: atom,
          platform: :host | :cuda | :pjrt_plugin,
          device_count: pos_integer,
          default_device_id: non_neg_integer,
          automatic_transfers: boolean
        }

  @doc """
  Returns the client called `name`, and starts it if need be.

      iex> EXLA.Client.fetch!(:host).platform
      :host
  """
  @spec fetch!(atom | t) :: t
  def fetch!(%__MODULE__{name: name}), do: fetch!(name)
  def fetch!(name), do: :persistent_term.get({__MODULE__, name}, nil) || start(name)

  @doc """
  The name of the default client.

  It is `config :exla, :default_client`, or else the first of `:preferred_clients` that starts.
  """
  @spec default_name() :: atom
  def default_name do
    Application.get_env(:exla, :default_client) ||
      :persistent_term.get({__MODULE__, {:default}}, nil) ||
      :global.trans({__MODULE__, self()}, &choose_default/0, [node()])
  end

  @doc """
  The platforms that work on this machine, each with its number of devices.

      iex> EXLA.Client.get_supported_platforms().host > 0
      true
  """
  @spec get_supported_platforms() :: %{atom => pos_integer}
  def get_supported_platforms do
    for name <- Enum.reverse(Config.names()),
        Config.available?(name),
        {:ok, client} <- [try_fetch(name)],
        into: %{} do
      {client.platform, client.device_count}
    end
  end

  @doc """
  The bytes that a client's tensors take.

    * `:allocated` - now, on all devices
    * `:peak` - at most, since the start or `reset_peak_memory/1`
    * `:per_device` - now, by device id
    * `:shared` - the segments and files that this node has mapped, each once. The others leave
      them out

  The temporaries of a compiled program count while it runs, unless it is very short or sharded.
  """
  @spec get_memory_statistics(atom | t) :: %{
          allocated: non_neg_integer,
          peak: non_neg_integer,
          per_device: %{non_neg_integer => non_neg_integer},
          shared: non_neg_integer
        }
  def get_memory_statistics(client) do
    {allocated, peak, per_device, shared} = Native.unwrap!(NIF.client_memory(fetch!(client).ref))
    per_device = per_device |> Enum.with_index(&{&2, &1}) |> Map.new()
    %{allocated: allocated, peak: max(peak, allocated), per_device: per_device, shared: shared}
  end

  @doc "Starts the peak of `get_memory_statistics/1` again from what is allocated now."
  @spec reset_peak_memory(atom | t) :: :ok
  def reset_peak_memory(client), do: Native.unwrap!(NIF.client_reset_peak(fetch!(client).ref))

  @doc false
  # The device that `:client` and `:device_id` name, as the NIF takes it.
  @spec place(atom | t | nil, non_neg_integer | nil) :: {reference, non_neg_integer}
  def place(client, device_id) do
    client = fetch!(client || default_name())
    {client.ref, device_id!(client, device_id)}
  end

  @doc false
  # Where to import something. With no `:device_id`, GPU memory stays on the GPU that it is on.
  @spec destination(keyword) :: {{reference, non_neg_integer}, boolean}
  def destination(options) do
    {place(options[:client], options[:device_id]), options[:device_id] == nil}
  end

  @doc false
  @spec device_id!(t, term) :: non_neg_integer
  def device_id!(%{default_device_id: id}, nil), do: id

  def device_id!(%{device_count: count}, id) when is_integer(id) and id >= 0 and id < count,
    do: id

  def device_id!(%{name: name, device_count: count}, id) do
    raise ArgumentError,
          "client #{inspect(name)} has devices 0 to #{count - 1}, got device #{inspect(id)}"
  end

  defp start(name) do
    config = Config.fetch!(name)
    paths = {config.plugin, Config.probe()}

    open =
      &NIF.client_open(
        &1,
        name,
        config.platform,
        paths,
        config.options,
        {config.automatic_transfers, config.defer_plugin?}
      )

    case Native.await(open) do
      {:ok, {ref, count}} ->
        fields = Map.take(config, [:platform, :default_device_id, :automatic_transfers])

        client =
          struct!(__MODULE__, Map.merge(fields, %{ref: ref, name: name, device_count: count}))

        device_id!(client, client.default_device_id)
        EXLA.Limits.limit_memory(config.memory_limit)
        :persistent_term.put({__MODULE__, name}, client)
        client

      {:error, :argument, message} ->
        raise ArgumentError, message

      {:error, reason, message} ->
        raise EXLA.Error,
          reason: if(reason == :cuda, do: :cuda, else: :plugin),
          message: "cannot start client #{inspect(name)}: #{message}#{Config.remedy(config)}"
    end
  end

  defp try_fetch(name) do
    {:ok, fetch!(name)}
  rescue
    error in EXLA.Error -> {:error, error}
  end

  defp choose_default do
    with nil <- :persistent_term.get({__MODULE__, {:default}}, nil) do
      preferred = Application.get_env(:exla, :preferred_clients, [:cuda, :host])
      name = Enum.find(preferred, :host, &(&1 == :host or (Config.available?(&1) and works?(&1))))
      :persistent_term.put({__MODULE__, {:default}}, name)
      name
    end
  end

  defp works?(name) do
    with {:error, error} <- try_fetch(name) do
      Logger.warning("EXLA will not use #{inspect(name)} by default: #{error.message}")
      false
    end
  end
end
