defmodule EXLA.Shared do
  @moduledoc """
  Whole models in shared memory, writable slots, and tensors for messages.

      iex> handle = EXLA.Shared.publish(%{weights: Nx.iota({2, 2}), bias: Nx.tensor([1, 2])})
      iex> %{bias: bias} = EXLA.Shared.open(handle)
      iex> EXLA.Shared.release(handle)
      :ok
      iex> Nx.to_list(bias)
      [1, 2]

  The handle is a small term that any node of the same user on this host can open.
  [Sharing tensors](sharing.md) has the whole contract.
  """

  alias EXLA.Defn.{Effect, Terms}
  alias EXLA.Shared.{Ref, Structure}
  alias EXLA.{Client, DeviceBuffer, Native, NIF, Pointer, Tensors, Typespec}
  alias Nx.Defn.Composite

  @enforce_keys [:segment, :name, :owner_node]
  defstruct @enforce_keys

  @typedoc "A handle to a published container."
  @type t :: %__MODULE__{segment: binary, name: String.t() | nil, owner_node: node}

  @by_value_up_to 1_048_576

  @collect_from 4 * 1024 * 1024

  @doc """
  Copies a container's tensors into one read-only segment, or one allocation on a GPU, and returns
  a handle to it.

  The tensors of an `Nx.LazyContainer` are loaded one at a time.

  ## Options

    * `:name` - a string of up to 120 bytes, under which any node of this user can open it. It then
      also lives for as long as any node holds tensors from it. Publishing under a name that is in
      use replaces it in one step
    * `:owner` - the process of this node whose exit releases it, by default the caller
    * `:permissions` - the segment's mode, by default `0o400`. GPU memory is for this user only
    * `:client` and `:device_id` - where the data goes. By default that is the GPU of the first
      tensor that is on one, or else the host
  """
  @spec publish(Nx.Container.t() | Nx.LazyContainer.t(), keyword) :: t
  def publish(container, options \\ []) do
    options =
      Keyword.validate!(options, [:name, :permissions, :client, :device_id, owner: self()])

    place = home(container, options)
    {name, mode} = {options[:name] && name!(options[:name]), Pointer.permissions!(options, 0o400)}

    {skeleton, {_count, reversed}} =
      Nx.LazyContainer.traverse(container, {0, []}, fn template, load, {index, leaves} ->
        {Structure.placeholder(index, template),
         {index + 1, [{Tensors.native_type(template), load} | leaves]}}
      end)

    {types, loaders} = reversed |> Enum.reverse() |> Enum.unzip()
    structure = Structure.encode(skeleton)
    writer = Native.call!(&NIF.container_create(&1, types, structure, mode, place))

    for {load, index} <- Enum.with_index(loaders) do
      # A tensor that was loaded for this must be gone before the next one is. The scheduler frees it
      # once this process has yielded.
      if write_tensor(writer, index, load.(), place) >= @collect_from do
        :erlang.garbage_collect()
        :erlang.yield()
      end
    end

    segment = Native.call!(&NIF.container_seal(&1, writer, name, options[:owner]))
    %__MODULE__{segment: segment, name: name, owner_node: node()}
  end

  defp home(container, options) do
    {client, device_id} =
      (options[:client] && {options[:client], nil}) || first_gpu(container) || {:host, nil}

    Client.place(client, options[:device_id] || device_id)
  end

  defp first_gpu(container) do
    container
    |> Terms.key_reduce(nil, fn
      %Nx.Tensor{data: %EXLA.Backend{buffer: %{ref: ref} = buffer}} = tensor, nil
      when node(ref) == node() ->
        on_gpu? = Client.fetch!(buffer.client_name).platform == :cuda
        {tensor, if(on_gpu?, do: {buffer.client_name, buffer.device_id})}

      _other, nil ->
        :descend

      part, found ->
        {part, found}
    end)
    |> elem(1)
  end

  defp write_tensor(writer, index, tensor, place) do
    operand = Tensors.operand(tensor)
    Native.call!(&NIF.container_write(&1, writer, index, operand, place))
    Nx.byte_size(tensor)
  end

  @doc """
  Returns the container behind a handle or a name. Its tensors are views, and stay valid whatever
  becomes of the publisher.

  A handle with a name opens the latest container of that name. Takes `:client` and `:device_id`.
  A container in host memory is copied if that client is a GPU's.
  """
  @spec open(t | String.t() | atom, keyword) :: Nx.Container.t()
  def open(handle, options \\ []) do
    place = Client.destination(Keyword.validate!(options, [:client, :device_id]))

    {structure, tensors} =
      case handle do
        %__MODULE__{name: nil, segment: segment} ->
          Native.call!(&NIF.container_open(&1, segment, place))

        %__MODULE__{name: name} ->
          Native.call!(&NIF.container_open_named(&1, name, place))

        name ->
          Native.call!(&NIF.container_open_named(&1, name!(name), place))
      end

    Structure.decode!(
      structure,
      Enum.map(tensors, &Tensors.from_buffer(DeviceBuffer.from_typed(&1)))
    )
  end

  @doc """
  Ends a publication, from its own node or a connected one.

  What was opened stays valid, and a name lasts while any node holds tensors from it.
  """
  @spec release(t) :: :ok | :already_released
  def release(%__MODULE__{segment: segment, owner_node: owner} = handle) do
    cond do
      Native.call!(&NIF.container_release(&1, segment)) -> :ok
      owner in Node.list(:connected) -> :erpc.call(owner, __MODULE__, :release, [handle])
      true -> :already_released
    end
  end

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

  It takes `:permissions`, by default `0o600`, and the `:client` and `:device_id` of a host client.
  """
  @spec slot(Nx.Tensor.t(), keyword) :: Nx.Tensor.t()
  def slot(%Nx.Tensor{} = template, options \\ []) do
    options = Keyword.validate!(options, [:permissions, :device_id, client: :host])

    mode = Bitwise.bor(Pointer.permissions!(options, 0), 0o600)
    place = Client.place(options[:client], options[:device_id])

    Tensors.from_native(
      Tensors.template(template),
      Native.call!(&NIF.slot_new(&1, Tensors.native_type(template), place, mode))
    )
  end

  @doc "Copies a tensor into a slot of the same type and shape."
  @spec write(Nx.Tensor.t(), Nx.t()) :: :ok
  def write(slot, tensor) do
    {slot, value} = {slot!(slot), Tensors.operand(Nx.to_tensor(tensor))}
    Native.call!(&NIF.slot_write(&1, slot, value))
  end

  @doc """
  Compiles `fun` and runs it on `arguments`, with its results going straight into `slots`.

  `slots` is a slot, or a container of them like the one that `fun` returns. The options are those
  of `EXLA`.
  """
  @spec fill(Nx.Container.t(), function, list, keyword) :: :ok
  def fill(slots, fun, arguments, options \\ []) when is_list(arguments) do
    Composite.reduce(slots, nil, fn slot, _ -> slot!(slot) end)
    # As in `Nx.Defn.jit/2`, lists and functions are not tensors but part of the program.
    fixed = Enum.map(arguments, &if(is_list(&1) or is_function(&1), do: {&1}))
    tensors = for {argument, nil} <- Enum.zip(arguments, fixed), do: argument

    traced = fn slots, tensors ->
      {arguments, []} =
        Enum.map_reduce(fixed, Tuple.to_list(tensors), fn
          nil, [tensor | rest] -> {tensor, rest}
          {argument}, rest -> {argument, rest}
        end)

      check_fits!(apply(fun, arguments), slots)
    end

    EXLA.jit_apply(traced, [slots, List.to_tuple(tensors)], [{:fill, true} | options])
    :ok
  end

  defp check_fits!(result, slots) do
    unless Nx.compatible?(result, slots) do
      raise ArgumentError,
            "the function returns #{inspect(Nx.to_template(result))}, which does not fit #{inspect(Nx.to_template(slots))}"
    end

    result
  end

  @doc "Refers to a slot, for `store/2` and `load/2`. Other slots of the same shape need no new compilation."
  @spec ref(Nx.Tensor.t()) :: Ref.t()
  def ref(slot) do
    handle =
      DeviceBuffer.new(
        Native.unwrap!(NIF.slot_handle(slot!(slot))),
        Typespec.tensor({:u, 64}, {})
      )

    %Ref{handle: Tensors.from_buffer(handle), typespec: Tensors.typespec(slot)}
  end

  @doc """
  In `defn`, copies a tensor into a slot and returns it. The result must be used, for example as
  the `:after` of an `EXLA.Signal.signal/3`.
  """
  @spec store(Ref.t(), Nx.t()) :: Nx.Tensor.t()
  def store(%Ref{} = ref, tensor), do: Effect.store(ref, Nx.to_tensor(tensor))

  @doc "In `defn`, reads a slot. The option `:after` is required: a tensor, such as one from `EXLA.Signal.wait/3`."
  @spec load(Ref.t(), keyword) :: Nx.Tensor.t()
  def load(%Ref{} = ref, options) do
    earlier =
      Keyword.validate!(options, [:after])[:after] ||
        raise ArgumentError, "load/2 needs `after: tensor`"

    Effect.load(ref, Nx.to_tensor(earlier))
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
  `Nx.backend_copy(tensor, EXLA.Backend)` in that time, which on one host gives a view.

      iex> {:ok, tensor} = EXLA.Shared.portable({:ok, Nx.tensor([1], backend: EXLA.Backend)})
      iex> tensor.data.__struct__
      Nx.BinaryBackend
  """
  @spec portable(term, keyword) :: term
  def portable(term, options \\ []) do
    lease =
      options |> Keyword.validate!([:lease]) |> Pointer.lease!() ||
        raise ArgumentError, "portable/2 needs a finite :lease"

    {term, held} =
      Terms.map_reduce(term, [], fn
        %Nx.Tensor{data: %EXLA.Backend{buffer: buffer}} = tensor, held ->
          if Nx.byte_size(tensor) <= @by_value_up_to do
            {Nx.backend_copy(tensor, Nx.BinaryBackend), held}
          else
            buffer = EXLA.Remote.localize(buffer)
            {Tensors.with_buffer(tensor, buffer), [buffer | held]}
          end

        _other, _held ->
          :descend
      end)

    # A timer holds its message, and drops it since no process has this name.
    if held != [], do: Process.send_after(EXLA.Shared.Lease, held, lease)
    term
  end

  defp slot!(%Nx.Tensor{data: %EXLA.Backend{buffer: %{ref: ref}}}) when node(ref) == node(),
    do: ref

  defp slot!(other) do
    raise ArgumentError,
          "expected a slot from EXLA.Shared.slot/2, or one imported from its pointer, got: #{inspect(other, limit: 8)}"
  end

  defp name!(name) when is_atom(name) or is_binary(name) do
    name = to_string(name)

    if byte_size(name) in 1..120,
      do: name,
      else: raise(ArgumentError, "a name must have from 1 to 120 bytes, got: #{inspect(name)}")
  end

  defp name!(other),
    do: raise(ArgumentError, "expected a handle or a name, got: #{inspect(other)}")
end
