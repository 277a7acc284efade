defmodule EXLA.DeviceBuffer do
  @moduledoc """
  A tensor's data on a device. It is freed when no process refers to it.

      iex> typespec = EXLA.Typespec.tensor({:u, 8}, {4})
      iex> buffer = EXLA.DeviceBuffer.place_on_device(<<1, 2, 3, 4>>, typespec, :host, 0)
      iex> EXLA.DeviceBuffer.read(buffer)
      <<1, 2, 3, 4>>
      iex> EXLA.DeviceBuffer.read(buffer, offset: 1, count: 2)
      <<2, 3>>

  Data is row-major and native-endian. 2- and 4-bit integers are given and returned as bitstrings.

  A buffer that was sent to another node works there for as long as its own node holds it.
  """

  alias EXLA.{Arguments, Client, Native, NIF, Remote, Typespec}

  @enforce_keys [:ref, :client_name, :device_id, :typespec]
  defstruct @enforce_keys

  @type t :: %__MODULE__{
          ref: reference,
          client_name: atom,
          device_id: non_neg_integer,
          typespec: Typespec.t()
        }

  @doc """
  Copies data to a device, by default the default client's default one.

  With `shared: true` it goes into shared memory, from which `EXLA.Pointer.export/2` copies nothing.
  """
  @spec place_on_device(
          bitstring,
          Typespec.t(),
          Client.t() | atom,
          non_neg_integer | nil,
          keyword
        ) :: t
  def place_on_device(data, typespec, client \\ nil, device_id \\ nil, options \\ []) do
    bytes = Typespec.to_bytes!(data, typespec)
    place = Client.place(client, device_id)
    mode = shared_mode(options)

    native_type = Typespec.to_native(typespec)
    new(Native.call!(&NIF.buffer_from_binary(&1, bytes, native_type, place, mode)), typespec)
  end

  @doc """
  Reads the data, or a part of it.

  The second argument is a number of bytes to read at most, `-1` for all, or options:

    * `:offset` - the first element, by default 0
    * `:count` - how many elements, by default all that follow
    * `:type` - the element type that you expect; another one raises

  On the host, a large result refers to the buffer's memory instead of copying it.
  """
  @spec read(t, integer | keyword) :: bitstring
  def read(buffer, part \\ [])

  def read(%__MODULE__{ref: ref} = buffer, part) when node(ref) != node() do
    Remote.call!(buffer, __MODULE__, :read, [buffer, part])
  end

  def read(%__MODULE__{} = buffer, -1), do: read(buffer, [])

  def read(%__MODULE__{typespec: %{type: {_, bits}, shape: shape}} = buffer, bytes)
      when is_integer(bytes) and bytes >= 0 do
    read(buffer, count: min(div(bytes * 8, bits), Tuple.product(shape)))
  end

  def read(%__MODULE__{ref: ref, typespec: %{type: {_, bits} = type, shape: shape}}, options)
      when is_list(options) do
    options = Keyword.validate!(options, [:count, offset: 0, type: type])
    {offset, total} = {options[:offset], Tuple.product(shape)}
    count = options[:count] || (is_integer(offset) && max(total - offset, 0))

    cond do
      options[:type] != type ->
        raise ArgumentError,
              "the buffer holds #{inspect(type)} elements, but #{inspect(options[:type])} were requested"

      not (is_integer(offset) and is_integer(count) and min(offset, count) >= 0 and
               offset + count <= total) ->
        raise ArgumentError,
              "cannot read #{inspect(count)} elements from offset #{inspect(offset)} of a buffer with #{total}"

      true ->
        read_bits(ref, {type, shape}, offset * bits, count * bits)
    end
  end

  @doc false
  @spec read_bits(reference, {Typespec.type(), tuple}, non_neg_integer, non_neg_integer) ::
          bitstring
  def read_bits(ref, native_type, start, size) do
    skip = rem(start, 8)

    case Native.call!(
           &NIF.buffer_read(&1, ref, native_type, div(start, 8), div(skip + size + 7, 8))
         ) do
      bytes when bit_size(bytes) == size -> bytes
      <<_::size(^skip), bits::bitstring-size(^size), _::bitstring>> -> bits
    end
  end

  @doc """
  Copies a buffer to a device of any client. It takes the options of `place_on_device/5`.

  A buffer in read-only shared memory gives a new view on its own device, not a copy.
  """
  @spec copy_to_device(t, Client.t() | atom, non_neg_integer | nil, keyword) :: t
  def copy_to_device(%__MODULE__{} = buffer, client, device_id \\ nil, options \\ []) do
    %{ref: ref} = localize(buffer)
    place = Client.place(client, device_id)
    mode = shared_mode(options)

    new(Native.call!(&NIF.buffer_copy(&1, ref, place, mode)), buffer.typespec)
  end

  @doc """
  Frees the buffer now, and ends the pointers to it.

  Tensors that were made from those pointers stay valid.
  """
  @spec deallocate(t) :: :ok | :already_deallocated
  def deallocate(%__MODULE__{ref: ref} = buffer) when node(ref) != node() do
    Remote.call!(buffer, __MODULE__, :deallocate, [buffer])
  end

  def deallocate(%__MODULE__{ref: ref}) do
    if NIF.buffer_deallocate(ref) == {:ok, true}, do: :ok, else: :already_deallocated
  end

  @doc "Whether the buffer has been deallocated or donated."
  @spec deleted?(t) :: boolean
  def deleted?(%__MODULE__{ref: ref} = buffer) when node(ref) != node() do
    Remote.call!(buffer, __MODULE__, :deleted?, [buffer])
  end

  def deleted?(%__MODULE__{ref: ref}), do: NIF.buffer_live(ref) != {:ok, true}

  @doc false
  @spec new({reference, atom, non_neg_integer}, Typespec.t()) :: t
  def new({ref, client_name, device_id}, typespec) do
    %__MODULE__{ref: ref, client_name: client_name, device_id: device_id, typespec: typespec}
  end

  @doc false
  @spec from_typed({{reference, atom, non_neg_integer}, {Typespec.type(), tuple}}) :: t
  def from_typed({native, native_type}), do: new(native, Typespec.from_native(native_type))

  @doc false
  # A buffer of this node. Another node's becomes a view if the two share memory, or else a copy.
  @spec localize(t) :: t
  def localize(%__MODULE__{ref: ref, typespec: typespec} = buffer) when node(ref) != node() do
    case Remote.view(buffer) do
      nil -> place_on_device(read(buffer), typespec, :host)
      view -> new(view, typespec)
    end
  end

  def localize(%__MODULE__{} = buffer), do: buffer

  @doc false
  # What the NIF takes for this buffer.
  @spec operand(t) :: reference
  def operand(%__MODULE__{ref: ref}) when node(ref) == node(), do: ref

  def operand(%__MODULE__{ref: ref} = buffer) when is_reference(ref),
    do: localize(buffer).ref

  def operand(other), do: Arguments.expected!("an EXLA.DeviceBuffer", other)

  defp shared_mode([]), do: nil

  defp shared_mode(options) do
    case Keyword.validate!(options, shared: false)[:shared] do
      true -> 0o400
      false -> nil
      other -> raise ArgumentError, ":shared must be a boolean, got: #{inspect(other)}"
    end
  end
end
