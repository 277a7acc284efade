defmodule EXLA.Encoding do
  @moduledoc false
  # How a tensor is stored, if not as its value: as quantized blocks, or as a view on a mapped matrix.

  alias EXLA.{DeviceBuffer, Native, NIF, Tensors, Terms, Typespec}
  alias Nx.Tensor

  @type step ::
          {:dequantize, atom}
          | {:reshape | :transpose, [non_neg_integer]}
          | {:convert, Nx.Type.t()}

  @doc "What is stored for a tensor, and the steps that make its value of that."
  @spec of(Tensor.t()) :: {Tensor.t(), [step]}
  def of(%Tensor{data: %{__struct__: EXLA.Backend, buffer: %{ref: ref}}} = tensor)
      when node(ref) == node() do
    case Native.unwrap!(NIF.buffer_encoding(ref)) do
      nil -> {tensor, []}
      {stored, steps} -> {Tensors.from_buffer(DeviceBuffer.from_typed(stored)), steps}
    end
  end

  def of(%Tensor{} = tensor), do: {tensor, []}

  @doc "Like `of/1` for a quantized tensor. Any other counts as stored as it is."
  @spec blocks(Tensor.t()) :: {Tensor.t(), [step]}
  def blocks(tensor) do
    case of(tensor) do
      {_stored, [{:dequantize, _format} | _]} = quantized -> quantized
      _dense -> {tensor, []}
    end
  end

  @doc """
  The encoding of an argument as the NIF takes it, if that is known without loading the argument.
  Nx passes a tensor as a closure over it alone. A wrong guess only costs a compilation.
  """
  @spec expected((-> Tensor.t())) :: {tuple, [step]} | nil
  def expected(argument) do
    with [%Tensor{data: %{__struct__: EXLA.Backend, buffer: %{ref: ref}}}] <- Terms.env(argument),
         true <- node(ref) == node(),
         {:ok, {stored, steps}} <- NIF.buffer_encoding(ref) do
      {Typespec.to_native(DeviceBuffer.from_typed(stored).typespec), steps}
    else
      _ -> nil
    end
  end

  @spec format(Tensor.t()) :: atom
  def format(tensor), do: elem(of(tensor), 1)[:dequantize]
end
