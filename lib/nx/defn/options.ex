defmodule EXLA.Defn.Options do
  @moduledoc false
  # The compiler's options, checked. Those that are not in `@public` are for EXLA's own use.

  require Logger

  alias EXLA.Graph.Nodes
  alias EXLA.{Client, Executable, Waiting}

  defstruct client: nil,
            device_id: nil,
            engine: nil,
            precision: :highest,
            indices: :check,
            xla_options: [],
            target: nil,
            cache: true,
            debug: false,
            hooks: %{},
            timeout: :infinity,
            telemetry: :long,
            profile: nil,
            sharding: nil,
            intercept: nil,
            arguments: nil,
            fill: false,
            expect_many_shapes: false,
            without_rules: []

  @type t :: %__MODULE__{
          client: Client.t(),
          device_id: non_neg_integer | nil,
          engine: :auto | :native | :xla,
          precision: :default | :high | :highest,
          indices: :check | :clamp,
          xla_options: Nodes.xla_options(),
          target: :cuda | nil,
          cache: boolean | Path.t(),
          debug: boolean,
          hooks: %{atom => function},
          timeout: timeout,
          telemetry: :long | :all,
          profile: reference | nil,
          sharding: {tuple, [[[non_neg_integer]]]} | nil,
          intercept: function | nil,
          arguments: [(-> Nx.Tensor.t())] | nil,
          fill: boolean,
          expect_many_shapes: boolean,
          without_rules: [atom | String.t()]
        }

  @public ~w(client device_id engine precision indices xla_options cache debug hooks timeout telemetry lazy_transfers run_options)a

  # Nx passes these on to whichever compiler is in use.
  @ignored [:compiler, :force, :garbage_collect, :max_concurrency, :on_conflict, :batch_keys]

  @spec new!(keyword) :: t
  def new!(options) do
    # As in any keyword list, the first entry for a key wins.
    parsed = List.foldr(options, %__MODULE__{}, &put!/2)
    client = Client.fetch!(parsed.client || Client.default_name())
    Client.device_id!(client, parsed.device_id)
    %{parsed | client: client, engine: parsed.engine || Executable.default_engine()}
  end

  @doc """
  Adds an option of EXLA's own. It travels under this module's name, since a library may well pass
  a `:profile` or a `:fill` of its own through.
  """
  @spec own(keyword, :profile | :intercept | :fill | :expect_many_shapes | :target, term) ::
          keyword
  def own(options, key, value), do: [{__MODULE__, {key, value}} | options]

  @doc "Whatever changes the compiled program."
  @spec key(t) :: tuple
  def key(%__MODULE__{} = options) do
    hooks = for {name, fun} <- options.hooks, fun != nil, do: name

    {options.client.name, options.device_id, options.precision, options.cache, hooks,
     options.sharding, options.fill, options.engine, options.without_rules, options.target,
     options.xla_options, options.indices}
  end

  @typedoc "What a run needs of the options. Even a short one is queued if it is `observed?`."
  @type call :: %{hooks: %{atom => function}, profile: reference | nil, observed?: boolean}

  @spec call(t) :: call
  def call(%__MODULE__{hooks: hooks, profile: profile, telemetry: telemetry}),
    do: %{hooks: hooks, profile: profile, observed?: profile != nil or telemetry == :all}

  defp put!({:timeout, timeout}, options) when timeout != nil,
    do: %{options | timeout: Waiting.timeout!(timeout)}

  defp put!({:telemetry, runs}, options) when runs in [:long, :all],
    do: %{options | telemetry: runs}

  defp put!({:hooks, hooks}, options) when is_map(hooks), do: %{options | hooks: hooks}

  defp put!({:client, name}, options) when is_atom(name) or is_struct(name, Client),
    do: %{options | client: name}

  defp put!({:device_id, id}, options), do: %{options | device_id: id}

  defp put!({:engine, engine}, options) when engine in [:auto, :native, :xla],
    do: %{options | engine: engine}

  defp put!({:precision, level}, options) when level in [:default, :high, :highest],
    do: %{options | precision: level}

  defp put!({:indices, mode}, options) when mode in [:check, :clamp],
    do: %{options | indices: mode}

  defp put!({:cache, cache}, options) when is_boolean(cache) or is_binary(cache),
    do: %{options | cache: cache}

  defp put!({:debug, debug}, options) when is_boolean(debug), do: %{options | debug: debug}
  defp put!({:lazy_transfers, mode}, options) when mode in [:opt_in, :always, :never], do: options
  defp put!({:run_options, list}, options) when is_list(list), do: options

  defp put!({:xla_options, given}, options),
    do: %{options | xla_options: Nodes.xla_options!(given)}

  defp put!({:without_rules, names}, options), do: %{options | without_rules: names}
  defp put!({__MODULE__, {key, value}}, options), do: %{options | key => value}
  defp put!({key, _value}, options) when key in @ignored, do: options
  defp put!({key, nil}, options) when key in @public, do: options

  defp put!({key, value}, _options) when key in @public do
    raise ArgumentError, "invalid value for the EXLA option #{inspect(key)}: #{inspect(value)}"
  end

  # Libraries pass their own options through to the compiler, as Axon does with `:mode`.
  defp put!({key, _value}, options) when is_atom(key) do
    :persistent_term.get({__MODULE__, key}, nil) || check_spelling(key)
    options
  end

  defp put!(option, _options),
    do:
      raise(
        ArgumentError,
        "EXLA's options must be a keyword list, got the entry #{inspect(option)}"
      )

  defp check_spelling(key) do
    :persistent_term.put({__MODULE__, key}, true)
    likeness = &String.jaro_distance(Atom.to_string(key), Atom.to_string(&1))
    nearest = Enum.max_by(@public, likeness)

    if likeness.(nearest) >= 0.85 do
      Logger.warning("EXLA ignores the option #{inspect(key)}. Did you mean #{inspect(nearest)}?")
    end
  end
end
