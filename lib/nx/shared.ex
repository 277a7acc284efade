defmodule EXLA.Shared do
  @moduledoc """
  Whole models in shared memory, writable slots, and tensors for messages.

      iex> handle = EXLA.Shared.publish(%{weights: Nx.iota({2, 2}), bias: Nx.tensor([1, 2])})
      iex> %{bias: bias} = EXLA.Shared.open(handle)
      iex> EXLA.Shared.release(handle)
      :ok
      iex> Nx.to_list(bias)
      [1, 2]

  The handle is a small term that any node of the same user on this host can open. A name needs no
  handle, and has versions. To serve a model, put one child in each node's supervision tree:

      {EXLA.Shared, name: "my_app/model", load: &MyApp.load_params/0}

  One node of the host then loads it, and any process gets its newest version from `current/1`.
  [Sharing tensors](sharing.md) has the whole contract, and [the serving guide](serving.md) a whole
  application.
  """

  alias EXLA.Defn.{Effect, Fill, Options}
  alias EXLA.Shared.{Follower, Loader, Location, Publication, Reader, Ref, Structure, Writer}
  alias EXLA.{Arguments, Client, DeviceBuffer, Native, NIF, Portable, Subscriptions}
  alias EXLA.{Tensors, Typespec}

  @enforce_keys [:segment, :name, :owner_node]
  defstruct @enforce_keys

  @typedoc "A handle to a published container."
  @type t :: %__MODULE__{
          segment: binary | nil,
          name: String.t() | {:file, String.t()} | nil,
          owner_node: node
        }

  @typedoc "A name in shared memory, of up to 120 bytes, or an ordinary file."
  @type name :: String.t() | atom | {:file, Path.t()}

  @typedoc "One live version of a name. Its `holders`, and on a GPU its `keeper`, are the ids of OS processes."
  @type listing :: %{
          name: String.t(),
          version: pos_integer,
          size: non_neg_integer,
          persist: boolean,
          holders: [pos_integer],
          keeper: pos_integer | nil,
          metadata: term
        }

  @typedoc "A GGUF file's tensors and metadata, by the names that it has for them."
  @type gguf :: %{tensors: %{String.t() => Nx.Tensor.t()}, metadata: %{String.t() => term}}

  @doc """
  Copies a container's tensors into one read-only segment, one allocation on a GPU or one file, and
  returns a handle to it.

  The tensors of an `Nx.LazyContainer` are loaded one at a time. Slots, signal pads and barriers in
  the container are not copied: whoever opens it gets the same ones. Quantized tensors keep their
  blocks, and large tensors that are equal, or each other's transposes, are stored once.

  ## Options

    * `:name` - makes it the next version of this name, in one step, for any node of this user. It
      then also lives for as long as any node [uses the name](sharing.md#names-and-versions).
      `{:file, path}` writes a file that takes the place of any other at `path`, once it is whole
    * `:metadata` - plain terms that go with it, such as a version string or Bumblebee's spec
    * `:owner` - the process of this node whose exit releases it, by default the caller. An owner
      holds only the latest version that it has given a name
    * `:persist` - if `true` it has no owner, and stays with no holder until `unpublish/1`. A
      newer version persists in its place
    * `:permissions` - the mode, by default `0o400`, or for a file `0o444` less the umask. GPU
      memory is for this user only
    * `:client` and `:device_id` - where the data goes. By default that is the GPU of the first
      tensor that is on one, or else the host
  """
  @spec publish(Nx.Container.t() | Nx.LazyContainer.t(), keyword) :: t
  def publish(container, options \\ []) do
    options =
      Arguments.options!(options, ~w(name metadata owner persist permissions client device_id)a)

    location = options[:name] && Location.new!(options[:name])
    segment = Writer.publish(container, location, options)
    %__MODULE__{segment: segment, name: location, owner_node: node()}
  end

  @doc """
  Returns the container behind a handle or a name. Its tensors are views, and stay valid whatever
  becomes of the publisher.

  A name, or a handle with one, gives its newest version. If that has ended, this raises
  `EXLA.Error` with the reason `:stale_pointer`.

  ## Options

    * `:client` and `:device_id` - a container in host memory is copied if that client is a GPU's
    * `:verify` - by default, a file's data is compared with its checksums once for each boot and
      each change to it. `true` does that on every open, and `false` never. Its size and its
      description are always checked
  """
  @spec open(t | name, keyword) :: Nx.Container.t()
  def open(handle, options \\ []),
    do: Reader.open!(source(handle), open_options(options)).container

  @doc """
  Like `open/2`, but it also gives the version and the metadata, or `:error` if nothing is there.

      iex> EXLA.Shared.publish(Nx.tensor([1, 2]), name: "doc/fetch", metadata: %{tag: "2.1"})
      iex> {:ok, publication} = EXLA.Shared.fetch("doc/fetch")
      iex> {publication.metadata, Nx.to_list(publication.container)}
      {%{tag: "2.1"}, [1, 2]}
      iex> EXLA.Shared.fetch("doc/nothing")
      :error
  """
  @spec fetch(t | name, keyword) :: {:ok, Publication.t()} | :error
  def fetch(handle, options \\ []) do
    with {:missing, _error} <- Reader.open(source(handle), open_options(options)), do: :error
  end

  defp open_options(options), do: Arguments.options!(options, [:client, :device_id, :verify])

  defp source(%__MODULE__{name: nil, segment: segment}), do: {:segment, segment}
  defp source(%__MODULE__{name: name}), do: Location.new!(name)
  defp source(name), do: Location.new!(name)

  @doc """
  Opens a name. If nothing is published there, one process of the host runs `load` and publishes
  its result, while the others wait. If that one raises or dies, another takes over.

      iex> params = EXLA.Shared.open_or_publish("doc/once", fn -> %{bias: Nx.tensor([1, 2])} end)
      iex> again = EXLA.Shared.open_or_publish("doc/once", fn -> raise "not called" end)
      iex> Nx.to_list(Nx.add(params.bias, again.bias))
      [2, 4]

  `load` returns a container, or `{container, metadata: term}`. The version has no owner: it lasts
  while any node holds tensors from it.

  If `:client` is a GPU's, `load` runs with the host as its default backend. The tensors then go straight
  into the shared allocation, and the card holds one copy.

  It takes the options of `open/2`, and `:metadata`, `:persist` and `:permissions` as `publish/2`
  does. After waiting `timeout:` milliseconds for another process, ten minutes by default, it raises
  `EXLA.Error` with the reason `:timeout`.
  """
  @spec open_or_publish(name, (-> term), keyword) :: Nx.Container.t()
  def open_or_publish(name, load, options \\ []) do
    location = Location.new!(name)
    Loader.open(location, load, Loader.options!(location, load, options)).container
  end

  @doc """
  A child that calls `open_or_publish/3` as it starts, and then keeps the name's newest version open
  for `current/1`.

  The children after it start once the model is there. If the name is unpublished, it keeps the last
  version.

  ## Options

  Besides those of `open_or_publish/3`:

    * `:name` - which is required
    * `:load` - the function to load with. Without one, it waits for another process to publish
    * `:prepare` - a function of each `EXLA.Shared.Publication`, which gives the container for
      `current/1`. If it raises for a later version, that is logged, and the last one stays
  """
  @spec child_spec(keyword) :: Supervisor.child_spec()
  def child_spec(options) do
    Keyword.keyword?(options) || Arguments.expected!("options as a keyword list", options)
    {own, options} = Keyword.split(options, [:name, :load, :prepare])

    location =
      Location.new!(own[:name] || raise(ArgumentError, "{EXLA.Shared, ...} needs a :name"))

    own[:prepare] == nil or is_function(own[:prepare], 1) or
      Arguments.expected!(":prepare to be a function of one argument", own[:prepare])

    options =
      if own[:load],
        do: Loader.options!(location, own[:load], options),
        else: Loader.options!(location, options)

    arguments = [location, own[:load], [prepare: own[:prepare]] ++ options]
    %{id: {__MODULE__, location}, start: {Follower, :start_link, arguments}}
  end

  @doc """
  The newest version of a name that a child of this node follows. See `child_spec/1`.

  It sends no message and copies nothing, so call it for each request or batch. Whoever keeps the
  result keeps that version in memory.
  """
  @spec current(name) :: Publication.t()
  def current(name), do: Follower.current(Location.new!(name))

  @doc """
  Stands for the container of `current/1`, at whatever time it is passed to a compiled function.

  So a serving that is built with it as its `:params`, such as one of Bumblebee's, follows each version
  from its next batch on. Do not give that `preallocate_params: true`, which copies one version for good.
  """
  @spec newest(name) :: Nx.LazyContainer.t()
  def newest(name), do: %EXLA.Shared.Newest{location: Location.new!(name)}

  @doc """
  Has `{:exla_shared, name, version}` sent to the caller within a second of each change in what the
  name gives. `version` is `nil` if there is none any more.

  The nodes need no connection. Of versions that follow each other closely, only the last may be
  told. The subscription keeps the newest version after its publisher exits, and ends with the process.
  """
  @spec subscribe(name) :: :ok
  def subscribe(name) do
    Subscriptions.subscribe(Location.new!(name), name)
    :ok
  end

  @doc "Ends the caller's subscription to a name, if it has one."
  @spec unsubscribe(name) :: :ok
  def unsubscribe(name), do: Subscriptions.unsubscribe(Location.new!(name))

  @doc """
  Ends a publication, from its own node or a connected one.

  What was opened stays valid, and a name keeps its newest version while any node uses the name.
  What persists, or is in a file, has no owner to release it: see `unpublish/1`.
  """
  @spec release(t) :: :ok | :already_released
  def release(%__MODULE__{segment: segment, owner_node: owner} = handle) do
    cond do
      segment == nil -> :already_released
      Native.call!(&NIF.container_release(&1, segment)) -> :ok
      owner in Node.list(:connected) -> :erpc.call(owner, __MODULE__, :release, [handle])
      true -> :already_released
    end
  end

  def release(other), do: Arguments.expected!("a handle from EXLA.Shared.publish/2", other)

  @doc "Removes every version from a name, or deletes its file. What was opened stays valid."
  @spec unpublish(name) :: :ok | :not_published
  def unpublish(name) do
    if Native.unwrap!(NIF.name_unpublish(Location.new!(name))), do: :ok, else: :not_published
  end

  @doc """
  Every live version that this user has in shared memory, by name and then from the newest down.
  `size` is in bytes. `mix exla.shared` prints the same.
  """
  @spec list() :: [listing]
  def list do
    for {name, version, size, persist, holders, keeper, metadata} <-
          Native.unwrap!(NIF.name_list()) do
      metadata = Structure.decode_metadata!(metadata)

      %{
        name: name,
        version: version,
        size: size,
        persist: persist,
        holders: holders,
        keeper: keeper,
        metadata: metadata
      }
    end
  end

  @doc """
  Returns a checkpoint's tensors by name, as views on the file itself.

  `path` is a safetensors file, the index of a sharded one, or a folder with either. It also serves
  as Bumblebee's reader:

      Bumblebee.load_model(repository, safetensors_reader: &EXLA.Shared.map_safetensors/1)

  It takes `:client` and `:device_id`, and copies the tensors if that client is a GPU's. They keep
  their values if the file is overwritten. See [Weights in files](sharing.md#weights-in-files).
  """
  @spec map_safetensors(Path.t(), keyword) :: %{String.t() => Nx.Tensor.t()}
  def map_safetensors(path, options \\ []),
    do:
      Reader.checkpoint(Arguments.path!(path), Arguments.options!(options, [:client, :device_id]))

  @doc """
  Returns a GGUF file's tensors, as views on the file itself, and its metadata.

  Given any part of a split model, it maps all parts. A quantized tensor has the type `f32`, and keeps
  its blocks. Shapes are as NumPy has them, so a dense layer's matrix is `{outputs, inputs}`. The
  options are those of `map_safetensors/2`. `EXLA.GGUF` makes a model for Bumblebee of the file, and
  [Quantized models](quantization.md#formats) lists the types that are read.
  """
  @spec map_gguf(Path.t(), keyword) :: gguf
  def map_gguf(path, options \\ []),
    do: Reader.gguf(Arguments.path!(path), Arguments.options!(options, [:client, :device_id]))

  @doc """
  Makes a slot: a tensor of zeros in writable shared memory, with the type and shape of `template`.

  Unlike any other tensor, a slot **changes** when a node writes to it, and so does every view on
  it. Ops on it read whatever it holds at that moment. Order writers and readers with
  `EXLA.Signal` or `EXLA.Barrier`.

      iex> slot = EXLA.Shared.slot(Nx.template({2}, :s32))
      iex> view = Nx.from_pointer({EXLA.Backend, client: :host}, Nx.to_pointer(slot, mode: :ipc), :s32, {2})
      iex> EXLA.Shared.fill(slot, &Nx.multiply(&1, 10), [Nx.tensor([1, 2])])
      iex> Nx.to_list(view)
      [10, 20]

  It is in host memory, unless `:client` is a GPU's. It also takes `:device_id`, and on the host
  `:permissions`, by default `0o600`.
  """
  @spec slot(Nx.Tensor.t(), keyword) :: Nx.Tensor.t()
  def slot(template, options \\ []) do
    is_struct(template, Nx.Tensor) || Arguments.expected!("a tensor or a template", template)
    options = Arguments.options!(options, [:permissions, :device_id, client: :host])

    mode = Bitwise.bor(Arguments.permissions!(options, 0), 0o600)
    place = Client.place(options[:client], options[:device_id])

    Tensors.from_native(
      Tensors.template(template),
      Native.call!(&NIF.slot_new(&1, Tensors.native_type(template), place, mode))
    )
  end

  @doc "Copies a tensor into a slot of the same type and shape."
  @spec write(Nx.Tensor.t(), Nx.t()) :: :ok
  def write(slot, tensor) do
    {slot, value} = {slot!(slot), Tensors.operand(tensor!(tensor))}
    Native.call!(&NIF.slot_write(&1, slot, value))
  end

  @doc """
  Compiles `fun` and runs it on `arguments`, with its results going straight into `slots`.

  `slots` is a slot, or a container of them like the one that `fun` returns. The options are those
  of `EXLA`.
  """
  @spec fill(Nx.Container.t(), function, list, keyword) :: :ok
  def fill(slots, fun, arguments, options \\ []) do
    is_list(arguments) || Arguments.expected!("a list of arguments", arguments)

    is_function(fun, length(arguments)) ||
      Arguments.expected!("a function of arity #{length(arguments)}", fun)

    Keyword.keyword?(options) || Arguments.expected!("options as a keyword list", options)
    slots!(slots)
    {filling, tensors} = Fill.wrap(fun, arguments)
    EXLA.jit_apply(filling, [slots, tensors], Options.own(options, :fill, true))
    :ok
  end

  @doc "Refers to a slot, for `store/2` and `load/2`. Other slots of the same shape need no new compilation."
  @spec ref(Nx.Tensor.t()) :: Ref.t()
  def ref(slot) do
    handle =
      DeviceBuffer.new(
        Native.unwrap!(NIF.slot_handle(slot!(slot))),
        Typespec.tensor({:u, 64}, {})
      )

    on_gpu? = EXLA.Client.fetch!(slot.data.buffer.client_name).platform == :cuda
    %Ref{handle: Tensors.from_buffer(handle), typespec: Tensors.typespec(slot), on_gpu?: on_gpu?}
  end

  @doc """
  In `defn`, copies a tensor into a slot and returns it. The result must be used, for example as
  the `:after` of an `EXLA.Signal.signal/3`.
  """
  @spec store(Ref.t(), Nx.t()) :: Nx.Tensor.t()
  def store(ref, tensor), do: Effect.store(ref!(ref), tensor!(tensor))

  @doc "In `defn`, reads a slot. The option `:after` is required: a tensor, such as one from `EXLA.Signal.wait/3`."
  @spec load(Ref.t(), keyword) :: Nx.Tensor.t()
  def load(ref, options) do
    earlier =
      Arguments.options!(options, [:after])[:after] ||
        raise ArgumentError, "load/2 needs `after: tensor`"

    Effect.load(ref!(ref), tensor!(earlier))
  end

  # These are the names that `defn` calls in another module.
  for name <- [:store, :load] do
    @doc false
    @spec unquote(:"__defn:#{name}__")(Ref.t(), term) :: Nx.Tensor.t()
    def unquote(:"__defn:#{name}__")(ref, argument), do: unquote(name)(ref, argument)
  end

  @doc """
  Prepares tensors, in any term, for a message from a process that will not hold on to them.

  Those of up to 1 MiB go by value, as `Nx.BinaryBackend` tensors. Larger ones are kept alive here
  for `lease:` milliseconds, by default 10 seconds. To keep one for longer, the receiver calls
  `Nx.backend_copy(tensor, EXLA.Backend)` in that time, which on one host gives a view. A stream,
  such as a streaming `Nx.Serving` gives, has each of its items prepared as it comes.

      iex> {:ok, tensor} = EXLA.Shared.portable({:ok, Nx.tensor([1], backend: EXLA.Backend)})
      iex> tensor.data.__struct__
      Nx.BinaryBackend
  """
  @spec portable(term, keyword) :: term
  def portable(term, options \\ []) do
    lease =
      options |> Arguments.options!([:lease]) |> Arguments.lease!() ||
        raise ArgumentError, "portable/2 needs a finite :lease"

    Portable.prepare(term, lease)
  end

  defp slot!(%Nx.Tensor{data: %EXLA.Backend{buffer: %{ref: ref}}}) when node(ref) == node(),
    do: ref

  defp slot!(other) do
    raise ArgumentError,
          "expected a slot from EXLA.Shared.slot/2, or one imported from its pointer, got: #{inspect(other, limit: 8)}"
  end

  defp slots!(slots) do
    # A number is a container whose only part is itself.
    leaf? = is_number(slots) or is_struct(slots, Complex) or is_struct(slots, Nx.Tensor)

    if leaf? or Nx.Container.impl_for(slots) == nil,
      do: slot!(slots),
      else: Nx.Container.reduce(slots, nil, fn part, _ -> slots!(part) end)
  end

  defp ref!(%Ref{} = ref), do: ref
  defp ref!(other), do: Arguments.expected!("a reference from EXLA.Shared.ref/1", other)

  defp tensor!(tensor) do
    Nx.to_tensor(tensor)
  rescue
    Protocol.UndefinedError -> Arguments.expected!("a tensor", tensor)
  end
end
