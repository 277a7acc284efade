defmodule EXLA.Executable do
  @moduledoc ~S'''
  A compiled program.

      iex> executable =
      ...>   EXLA.Executable.compile("""
      ...>   func.func @main(%x: tensor<2xui8>) -> tensor<2xui8> {
      ...>     %y = stablehlo.add %x, %x : tensor<2xui8>
      ...>     return %y : tensor<2xui8>
      ...>   }
      ...>   """)
      iex> [typespec] = executable.parameters
      iex> [y] = EXLA.Executable.run(executable, [EXLA.DeviceBuffer.place_on_device(<<1, 2>>, typespec)])
      iex> EXLA.DeviceBuffer.read(y)
      <<2, 4>>

  `parameters` and `results` hold the typespecs of its signature. An executable that was sent to
  another node works there, if its own node still holds it when it is first run.
  '''

  require Logger

  alias EXLA.Graph.Nodes

  alias EXLA.{
    Arguments,
    BinaryBuffer,
    Cache,
    Client,
    DeviceBuffer,
    Graph,
    Native,
    NIF,
    Remote,
    Run,
    Typespec,
    Waiting
  }

  @enforce_keys [:ref, :client_name, :device_id, :parameters, :results, :partitions, :origin]
  defstruct @enforce_keys

  @typedoc "`origin` says whether it was built just now, or came from a dump or a cache file."
  @type t :: %__MODULE__{
          ref: reference,
          client_name: atom,
          device_id: non_neg_integer | nil,
          parameters: [Typespec.t()],
          results: [Typespec.t()],
          partitions: pos_integer,
          origin: :compiled | :loaded
        }

  @type argument :: DeviceBuffer.t() | BinaryBuffer.t()

  @doc """
  Compiles a graph, or StableHLO text with a function `main`.

  ## Options

    * `:client` - by default, `EXLA.Client.default_name/0`
    * `:device_id` - where it runs. By default, that is where its arguments are
    * `:engine` - for a graph on the host, `:auto`, `:native` or `:xla`. By default, it is
      `config :exla, :engine`, or else `:auto`
    * `:precision` - for a graph, `:highest` (the default), `:high` or `:default`
    * `:indices` - for a graph, `:check` (the default) or `:clamp`. See [Numerics](numerics.md#indices)
    * `:xla_options` - [XLA's debug options](compiler.md#xla-options) for this compilation
    * `:cache` - a file to keep the compiled code in, or `false` to ignore `config :exla, :cache_dir`
  """
  @spec compile(Graph.t() | binary, keyword) :: t
  def compile(program, options \\ []) do
    options =
      Keyword.validate!(options, [
        :client,
        :device_id,
        :engine,
        :precision,
        :indices,
        :cache,
        :xla_options,
        :target,
        :without_rules
      ])

    case program do
      %Graph{nodes: nodes, main: main} ->
        nodes |> Nodes.lower(main, options) |> from_source(options)

      text when is_binary(text) ->
        compile_text(text, options)

      other ->
        Arguments.expected!("an EXLA.Graph or StableHLO text", other)
    end
  end

  defp compile_text(text, options) do
    xla_options = Nodes.xla_options!(options[:xla_options])
    from_source(Native.call!(&NIF.source_from_text(&1, text, xla_options)), options)
  rescue
    error in EXLA.Error ->
      case mistake_in_text(error.message) do
        nil -> reraise error, __STACKTRACE__
        message -> reraise ArgumentError, message, __STACKTRACE__
      end
  end

  defp mistake_in_text(message) do
    cond do
      found = Regex.run(~r/-"?:(\d+):\d+\)?: (?:error: )?(.*)/, message) ->
        "line #{Enum.at(found, 1)}: #{Enum.at(found, 2)}"

      found = Regex.run(~r/(?:handler registered for|custom call to) (\S+)/, message) ->
        "the program needs the custom call #{inspect(Enum.at(found, 1))}, which EXLA does not have. " <>
          "Those for JAX's linear algebra are part of jaxlib, not of XLA: do that step with " <>
          "Nx.LinAlg. EXLA.CustomCall.Spec.register/4 adds a handler of your own"

      true ->
        nil
    end
  end

  @doc """
  Runs the program and returns its results. An accelerator may [still be computing](gpus.md#queued-work) them.

  A list of argument lists gives a list of result lists. A sharded program takes one for each
  device. The option `:device_id` overrides the one that it was compiled with, and `:timeout` is
  [a deadline](compiler.md#deadlines) for each run, in milliseconds.
  """
  @spec run(t, [argument] | [[argument]], keyword) ::
          [DeviceBuffer.t()] | [[DeviceBuffer.t()]]
  def run(executable, arguments, options \\ [])

  def run(%__MODULE__{partitions: 1} = executable, [first | _] = lists, options)
      when is_list(first) do
    Enum.map(lists, &run(executable, &1, options))
  end

  def run(%__MODULE__{partitions: 1} = executable, arguments, options) when is_list(arguments) do
    options = Keyword.validate!(options, [:device_id, timeout: :infinity])

    {device_id, run} =
      {options[:device_id] || executable.device_id, describe(executable, options)}

    {executable, operands} =
      Remote.within(run.deadline, fn ->
        {localize(executable), Enum.map(arguments, &operand/1)}
      end)

    device = device(Client.fetch!(executable.client_name), device_id)

    results =
      with :slow <- Run.short(executable.ref, operands, device, false),
           do: Run.queued(run, executable.ref, operands, device)

    Enum.zip_with(results, executable.results, &DeviceBuffer.new/2)
  end

  def run(%__MODULE__{} = executable, shards, options) when is_list(shards) do
    run = describe(executable, Keyword.validate!(options, timeout: :infinity))

    {operands, executable} =
      Remote.within(run.deadline, fn ->
        {for(shard <- shards, do: Enum.map(List.wrap(shard), &operand/1)), localize(executable)}
      end)

    for results <- Run.sharded(run, executable.ref, operands) do
      Enum.zip_with(results, executable.results, &DeviceBuffer.new/2)
    end
  end

  defp describe(executable, options),
    do: %Run{client: executable.client_name, deadline: Waiting.deadline(options[:timeout])}

  defp operand(%BinaryBuffer{data: data, typespec: typespec}),
    do: BinaryBuffer.operand(data, typespec)

  defp operand(buffer), do: DeviceBuffer.operand(buffer)

  @doc """
  Returns the executable as a binary, for `load/2`.

  It holds the StableHLO and the options. It also holds XLA's code with the identity of the plugin and
  CPU or, for the native engine, the graph.
  """
  @spec dump(t) :: binary
  def dump(%__MODULE__{ref: ref} = executable) when node(ref) != node() do
    Remote.call!(executable, __MODULE__, :dump, [executable])
  end

  def dump(%__MODULE__{ref: ref}), do: Native.call!(&NIF.program_dump(&1, ref))

  @doc """
  Loads a dump. XLA compiles it again if it was made with another build of EXLA, plugin or CPU.

  Takes `:client` and `:device_id`. A dump holds machine code, so load only those that you trust.

  `load(client, dump)`, as the Hex package has it, is the same as `load(dump, client: client)`.
  """
  @spec load(binary, keyword) :: t
  @spec load(Client.t() | atom, binary) :: t
  def load(dump, options \\ [])

  def load(client, dump)
      when is_struct(client, Client) or (is_atom(client) and not is_list(dump)) do
    is_binary(dump) ||
      Arguments.expected!("a binary from this package's EXLA.Executable.dump/1", dump)

    load(dump, client: client)
  end

  def load(dump, options) do
    options = Keyword.validate!(options, [:client, :device_id])
    create(options, &NIF.program_load(&1, &2, dump))
  end

  @doc false
  @spec from_source(reference, keyword) :: t
  def from_source(source, options) do
    location = cache_location(options[:cache])
    engine = options[:engine] || default_engine()
    encodings = options[:encodings] || []
    create(options, &NIF.program_compile(&1, &2, source, engine, encodings, location))
  end

  @doc false
  @spec default_engine() :: atom
  def default_engine, do: Application.get_env(:exla, :engine, :auto)

  @doc false
  # Which engine the program has and why, how often each rewrite or guard fired, and why any declined.
  @spec report(t) :: %{
          engine: :native | :xla,
          reason: String.t(),
          rules: %{String.t() => pos_integer},
          declined: %{{String.t(), String.t()} => pos_integer}
        }
  def report(%__MODULE__{ref: ref}) do
    {engine, reason, rules, declined, _warnings} = Native.unwrap!(NIF.program_report(ref))
    %{engine: engine, reason: reason, rules: Map.new(rules), declined: Map.new(declined)}
  end

  @doc false
  # A line for each step of its plan. XLA's code has none.
  @spec listing(t) :: [String.t()]
  def listing(%__MODULE__{ref: ref}), do: Native.call!(&NIF.program_listing(&1, ref))

  @doc false
  @spec localize(t) :: t
  def localize(%__MODULE__{ref: ref} = executable) when node(ref) != node() do
    name = executable.client_name
    options = [client: if(Client.Config.available?(name), do: name, else: :host)]
    copy = fn -> executable |> dump() |> load(options) end
    Cache.fetch({__MODULE__, ref}, copy, &size/1, Remote.deadline())
  end

  def localize(%__MODULE__{} = executable), do: executable

  @doc false
  # The device as the NIF takes it: an id, and whether to prefer that of the arguments.
  @spec device(Client.t(), non_neg_integer | nil) :: {non_neg_integer, boolean}
  def device(client, device_id), do: {Client.device_id!(client, device_id), device_id == nil}

  @doc false
  # An estimate of the bytes that it keeps.
  @spec size(t) :: non_neg_integer
  def size(%__MODULE__{ref: ref}), do: Native.call!(&NIF.program_size(&1, ref))

  defp create(options, call) do
    client = Client.fetch!(options[:client] || Client.default_name())
    device(client, options[:device_id])
    {{{ref, partitions}, {parameters, results}}, outcome} = Native.call!(&call.(&1, client.ref))

    with {:not_saved, why} <- outcome do
      Logger.warning("EXLA could not write its cache file #{why}")
    end

    for warning <- elem(Native.unwrap!(NIF.program_report(ref)), 4), do: Logger.warning(warning)

    %__MODULE__{
      ref: ref,
      client_name: client.name,
      device_id: options[:device_id],
      parameters: Enum.map(parameters, &Typespec.from_native/1),
      results: Enum.map(results, &Typespec.from_native/1),
      partitions: partitions,
      origin: if(outcome == :loaded, do: :loaded, else: :compiled)
    }
  end

  defp cache_location(false), do: nil
  defp cache_location(path) when is_binary(path), do: {:file, Path.expand(path)}

  defp cache_location(default) when default in [nil, true] do
    if directory = Application.get_env(:exla, :cache_dir),
      do: {:directory, Path.expand(directory)}
  end

  defp cache_location(other),
    do: raise(ArgumentError, ":cache must be a boolean or a path, got: #{inspect(other)}")
end
