defmodule EXLA.Tensors do
  @moduledoc false
  # Between Nx's tensors and the core's buffers.

  alias EXLA.{BinaryBuffer, DeviceBuffer, Typespec}
  alias Nx.Tensor

  @doc "What the NIF takes for a tensor. One of another backend is copied, by way of the host if it is large."
  @spec operand(Tensor.t() | integer) :: term
  def operand(%Tensor{data: %{__struct__: EXLA.Backend, buffer: %{ref: ref}}})
      when node(ref) == node(), do: ref

  def operand(%Tensor{data: %{__struct__: EXLA.Backend, buffer: buffer}}),
    do: DeviceBuffer.operand(buffer)

  def operand(index) when is_integer(index),
    do: index |> max(-0x8000000000000000) |> min(0x7FFFFFFFFFFFFFFF)

  def operand(%Tensor{data: %Nx.Defn.Expr{}} = tensor) do
    raise ArgumentError,
          "cannot pass a tensor expression as argument to defn, got: #{inspect(tensor)}"
  end

  def operand(%Tensor{} = tensor),
    do: BinaryBuffer.operand(Nx.to_binary(tensor), typespec(tensor))

  @doc "The tensor's buffer, or a copy of its data on `client`."
  @spec to_buffer(Tensor.t(), atom) :: DeviceBuffer.t()
  def to_buffer(%Tensor{data: %{__struct__: EXLA.Backend, buffer: buffer}}, _client), do: buffer

  def to_buffer(tensor, client),
    do: DeviceBuffer.place_on_device(Nx.to_binary(tensor), typespec(tensor), client)

  @doc "Gives `template` the data in a buffer from the NIF."
  @spec from_native(Tensor.t(), {reference, atom, non_neg_integer}) :: Tensor.t()
  def from_native(%Tensor{} = template, {ref, client_name, device_id}) do
    buffer = %DeviceBuffer{
      ref: ref,
      client_name: client_name,
      device_id: device_id,
      typespec: typespec(template)
    }

    %{template | data: %{__struct__: EXLA.Backend, buffer: buffer}}
  end

  @doc "Puts buffers from the NIF into a container of templates."
  @spec from_natives(list, term) :: term
  def from_natives([native], %Tensor{} = template), do: from_native(template, native)

  def from_natives(natives, templates) do
    templates
    |> Nx.Defn.Composite.traverse(natives, fn template, [native | rest] ->
      {from_native(template, native), rest}
    end)
    |> elem(0)
  end

  @spec from_buffer(DeviceBuffer.t()) :: Tensor.t()
  def from_buffer(%DeviceBuffer{typespec: %{type: type, shape: shape}} = buffer) do
    with_buffer(
      %Tensor{type: type, shape: shape, names: List.duplicate(nil, tuple_size(shape))},
      buffer
    )
  end

  @spec with_buffer(Tensor.t(), DeviceBuffer.t()) :: Tensor.t()
  def with_buffer(%Tensor{} = template, buffer),
    do: %{template | data: %{__struct__: EXLA.Backend, buffer: buffer}}

  @doc "The type of the whole tensor, with any vectorized axes."
  @spec typespec(Tensor.t()) :: Typespec.t()
  def typespec(%Tensor{type: type, shape: shape, vectorized_axes: []}),
    do: %Typespec{type: type, shape: shape}

  def typespec(%Tensor{} = tensor), do: typespec(Nx.devectorize(tensor))

  @spec native_type(Tensor.t()) :: {Typespec.type(), tuple}
  def native_type(tensor), do: Typespec.to_native(typespec(tensor))

  @doc "A template for a value that a function returns, which is never donatable."
  @spec template(Tensor.t()) :: Tensor.t()
  def template(%Tensor{} = tensor),
    do: Map.replace(%{tensor | data: %Nx.TemplateBackend{}}, :donatable?, false)

  @doc "The tensor's data, padded to whole bytes."
  @spec to_bytes(Tensor.t()) :: binary
  def to_bytes(tensor), do: Typespec.to_bytes!(Nx.to_binary(tensor), typespec(tensor))

  @doc "One element's bytes. Narrow floats are rounded as Nx rounds them in a list."
  @spec encode(number | Complex.t() | atom, Nx.Type.t()) :: binary
  def encode(number, {kind, bits}) when kind in [:s, :u] and is_integer(number) and bits >= 8,
    do: <<number::size(bits)-native>>

  def encode(number, {:f, bits}) when is_number(number) and bits >= 32,
    do: <<number::float-size(bits)-native>>

  def encode(number, type),
    do: to_bytes(Nx.tensor([number], type: type, backend: Nx.BinaryBackend))
end
