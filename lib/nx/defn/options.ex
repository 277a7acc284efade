defmodule EXLA.Defn.Options do
  @moduledoc false
  # The compiler's options, checked. The last four fields are for EXLA's own use.

  alias EXLA.Client

  defstruct [:client, :device_id, :sharding, :intercept] ++
              [
                precision: :default,
                cache: true,
                debug: false,
                hooks: %{},
                fill: false,
                expect_many_shapes: false
              ]

  @type t :: %__MODULE__{
          client: Client.t(),
          device_id: non_neg_integer | nil,
          precision: :default | :high | :highest,
          cache: boolean | Path.t(),
          debug: boolean,
          hooks: %{atom => function},
          sharding: {tuple, [[[non_neg_integer]]]} | nil,
          intercept: function | nil,
          fill: boolean,
          expect_many_shapes: boolean
        }

  @public [:client, :device_id, :precision, :cache, :debug, :hooks, :lazy_transfers, :run_options]

  # Nx and its libraries pass these on to whichever compiler is in use.
  @ignored [:compiler, :force, :garbage_collect, :max_concurrency, :on_conflict, :batch_keys]

  @spec new!(keyword) :: t
  def new!(options) do
    # As in any keyword list, the first entry for a key wins.
    parsed = List.foldr(options, %__MODULE__{}, &put!/2)
    client = Client.fetch!(parsed.client || Client.default_name())
    Client.device_id!(client, parsed.device_id)
    %{parsed | client: client}
  end

  @doc "Whatever changes the compiled program."
  @spec key(t) :: tuple
  def key(%__MODULE__{} = options) do
    hooks = for {name, fun} <- options.hooks, fun != nil, do: name

    {options.client.name, options.device_id, options.precision, options.cache, hooks,
     options.sharding, options.fill}
  end

  defp put!({:hooks, hooks}, options) when is_map(hooks), do: %{options | hooks: hooks}

  defp put!({:client, name}, options) when is_atom(name) or is_struct(name, Client),
    do: %{options | client: name}

  defp put!({:device_id, id}, options), do: %{options | device_id: id}

  defp put!({:precision, level}, options) when level in [:default, :high, :highest],
    do: %{options | precision: level}

  defp put!({:cache, cache}, options) when is_boolean(cache) or is_binary(cache),
    do: %{options | cache: cache}

  defp put!({:debug, debug}, options) when is_boolean(debug), do: %{options | debug: debug}
  defp put!({:lazy_transfers, mode}, options) when mode in [:opt_in, :always, :never], do: options
  defp put!({:run_options, list}, options) when is_list(list), do: options

  defp put!({key, value}, options) when key in [:intercept, :fill, :expect_many_shapes],
    do: %{options | key => value}

  defp put!({key, _value}, options) when key in @ignored, do: options
  defp put!({key, nil}, options) when key in @public, do: options

  defp put!({key, value}, _options) when key in @public do
    raise ArgumentError, "invalid value for the EXLA option #{inspect(key)}: #{inspect(value)}"
  end

  defp put!(option, _options) do
    raise ArgumentError,
          "unknown EXLA option #{inspect(option)}. The options are #{inspect(@public)}"
  end
end
