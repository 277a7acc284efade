defmodule EXLA.Pointer do
  @moduledoc """
  Pointers to buffers, for other libraries and other OS processes.

  With Nx, use `Nx.to_pointer/2` and `Nx.from_pointer/5`, which take the same options.

      iex> typespec = EXLA.Typespec.tensor({:u, 8}, {3})
      iex> buffer = EXLA.DeviceBuffer.place_on_device(<<1, 2, 3>>, typespec, :host)
      iex> pointer = EXLA.Pointer.export(buffer, mode: :ipc)
      iex> view = EXLA.Pointer.import(pointer, typespec, client: :host)
      iex> EXLA.DeviceBuffer.deallocate(buffer)
      iex> EXLA.DeviceBuffer.read(view)
      <<1, 2, 3>>

  A pointer is valid while its buffer lives, and in any case until its lease ends. Importing one
  that is no longer valid raises, and what was imported in time stays valid.
  [Sharing tensors](sharing.md) has the whole contract.
  """

  alias EXLA.{Arguments, Client, DeviceBuffer, IPC, Native, NIF, Typespec}

  defstruct [:kind, :address, :data_size, :handle]

  @typedoc "An `EXLA.Pointer`, or an `Nx.Pointer`, which has the same fields."
  @type t :: %{
          :kind => :local | :ipc,
          :address => non_neg_integer | nil,
          :data_size => non_neg_integer | nil,
          :handle => binary | nil,
          optional(:__struct__) => module
        }

  @doc """
  Returns a pointer to a buffer. Exporting it again gives the same one, with a renewed lease.

  ## Options

    * `:mode` - `:local` (the default) for the buffer's address in this OS process, or `:ipc` for a
      handle that other processes can open
    * `:lease` - for how many milliseconds the pointer outlives the buffer at least, counted from
      now, or `:infinity`. Defaults to 10 seconds
    * `:permissions` - with `:ipc` on the host, the segment's mode. Defaults to `0o400`, or for a
      slot to its own
    * `:format` - with `:ipc` on a GPU, `:cuda_ipc` gives CUDA's own 64-byte handle, for other
      libraries. See [GPUs](gpus.md#other-libraries)
  """
  @spec export(DeviceBuffer.t(), keyword) :: t
  def export(buffer, options \\ [])

  def export(%DeviceBuffer{typespec: typespec} = buffer, options) do
    options = Arguments.options!(options, [:lease, :permissions, :format, mode: :local])
    {ref, lease} = {DeviceBuffer.operand(buffer), Arguments.lease!(options)}
    permissions = Arguments.permissions!(options, nil)

    issued =
      case {options[:mode], options[:format]} do
        {:local, nil} ->
          Native.call!(&NIF.export_local(&1, ref, lease))

        {:ipc, format} when format in [nil, :cuda_ipc] ->
          IPC.export(ref, Typespec.to_native(typespec), permissions, format == :cuda_ipc, lease)

        {mode, format} when mode in [:local, :ipc] ->
          raise ArgumentError,
                ":format must be :cuda_ipc, with `mode: :ipc`, got: #{inspect(format)}"

        {other, _format} ->
          raise ArgumentError, ":mode must be :local or :ipc, got: #{inspect(other)}"
      end

    new(issued, Typespec.byte_size(typespec))
  end

  def export(other, _options), do: Arguments.expected!("an EXLA.DeviceBuffer", other)

  @doc """
  Returns a buffer on the memory behind a pointer, without a copy.

  ## Options

    * `:client` and `:device_id` - where the buffer belongs. With no `:device_id`, GPU memory stays
      on the GPU that it is on
    * `:keep_alive` - for a local pointer with no `handle`, which is another library's: a term that
      owns the memory, to be held for as long as the buffer lives

  Another library's memory is checked to be readable now, and is copied unless it is aligned, to 64
  bytes on the host and 256 on a GPU. It is up to you that it stays mapped, and that nobody writes
  it during a computation.
  """
  @spec import(t, Typespec.t(), keyword) :: DeviceBuffer.t()
  def import(pointer, typespec, options \\ [])

  def import(
        %{kind: _, address: _, handle: _, data_size: size} = pointer,
        %Typespec{} = typespec,
        options
      ) do
    options = Arguments.options!(options, [:client, :device_id, :keep_alive])
    needed = Typespec.byte_size(typespec)

    unless size == nil or (is_integer(size) and size >= needed) do
      raise ArgumentError,
            "the pointer is to #{inspect(size)} bytes, but type #{inspect(typespec.type)} and shape #{inspect(typespec.shape)} take #{needed}"
    end

    pointer
    |> open(Typespec.to_native(typespec), Client.destination(options), options)
    |> DeviceBuffer.new(typespec)
  end

  def import(pointer, typespec, _options) do
    raise ArgumentError,
          "expected a pointer and an EXLA.Typespec, got: #{inspect(pointer)} and #{inspect(typespec)}"
  end

  defp open(%{kind: :local, handle: nil, address: address}, type, place, options) do
    Native.call!(&NIF.import_foreign(&1, address, type, place, options[:keep_alive]))
  end

  defp open(%{kind: :local, handle: handle, address: address}, type, place, _options) do
    Native.call!(&NIF.import_issued(&1, handle, address, type, place))
  end

  defp open(%{kind: :ipc, handle: handle}, type, place, _options) when is_binary(handle),
    do: IPC.import(handle, type, place)

  defp open(pointer, _type, _place, _options) do
    raise ArgumentError,
          "expected a :local pointer with an address or an :ipc pointer with a handle, got: #{inspect(pointer)}"
  end

  @doc """
  Ends a pointer now. Call it in the OS process that made the pointer.

  The buffer, and whatever was imported from the pointer, stay valid.
  """
  @spec release(t) :: :ok | :already_released
  def release(%{kind: _, handle: handle}) when is_binary(handle) do
    if Native.unwrap!(NIF.export_release(handle)), do: :ok, else: :already_released
  end

  def release(other), do: Arguments.expected!("a pointer that EXLA issued", other)

  @doc false
  @spec new({non_neg_integer | nil, binary}, non_neg_integer) :: t
  def new({address, handle}, size) do
    %__MODULE__{
      kind: if(address, do: :local, else: :ipc),
      address: address,
      handle: handle,
      data_size: size
    }
  end

  @doc false
  @spec ipc_handle!(term) :: binary
  def ipc_handle!(%{kind: :ipc, handle: handle}) when is_binary(handle), do: handle

  def ipc_handle!(other), do: Arguments.expected!("an :ipc pointer", other)
end
