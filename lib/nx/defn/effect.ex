defmodule EXLA.Defn.Effect do
  @moduledoc false
  # A block that works on shared memory from inside a compiled program: a signal, a wait, or a store
  # to or load from a slot. Its first operand is the id of the pads or the slot. Effects happen in
  # the order in which they were written. A collective has too many operands for a block, so it is a
  # `runtime_call` with this struct among its options.

  alias EXLA.Shared.Ref
  alias EXLA.{DeviceBuffer, Signal, Tensors}

  defstruct [:kind]

  @type t :: %__MODULE__{kind: tuple}

  @spec signal(Nx.Tensor.t(), Signal.t(), list, atom | tuple, atom | tuple, timeout) ::
          Nx.Tensor.t()
  def signal(tensor, %Signal{shape: shape} = pad, index, condition, change, timeout) do
    fits? = fn {at, size} -> not is_integer(at) or at in 0..(size - 1) end

    unless is_list(index) and length(index) == tuple_size(shape) and
             index |> Enum.zip(Tuple.to_list(shape)) |> Enum.all?(fits?) do
      raise ArgumentError,
            "index #{inspect(index)} is out of range for a signal pad of shape #{inspect(shape)}"
    end

    {{condition, awaited}, {change, value}} = {split(condition), split(change)}
    numbers = Nx.stack(Enum.map(index ++ [awaited, value], &integer!/1))
    timeout = if timeout != :infinity, do: timeout
    block = %__MODULE__{kind: {:signal, condition, change, timeout}}
    through(tensor, &Nx.block(block, [handle(pad), numbers, &1], &1, fn _, _, _, x -> x end))
  end

  @spec store(Ref.t(), Nx.Tensor.t()) :: Nx.Tensor.t()
  def store(%Ref{handle: handle, typespec: typespec, on_gpu?: on_gpu?}, tensor) do
    if Tensors.typespec(tensor) != typespec do
      raise ArgumentError,
            "cannot store #{inspect(Tensors.template(tensor))} in a slot of #{inspect(typespec)}"
    end

    through(
      tensor,
      &Nx.block(%__MODULE__{kind: {:store, on_gpu?}}, [handle, &1], &1, fn _, _, x -> x end)
    )
  end

  @spec load(Ref.t(), Nx.Tensor.t()) :: Nx.Tensor.t()
  def load(%Ref{handle: handle, typespec: %{type: type, shape: shape}} = ref, earlier) do
    # The result must come from the handle, or Nx would take it for a constant.
    placeholder = fn _, handle, _ -> handle |> Nx.as_type(type) |> Nx.broadcast(shape) end

    Nx.block(
      %__MODULE__{kind: {:load, ref.on_gpu?}},
      [handle, Nx.devectorize(earlier)],
      Nx.template(shape, type),
      placeholder
    )
  end

  @spec handle(Signal.t()) :: Nx.Tensor.t()
  def handle(%Signal{handle: %DeviceBuffer{} = buffer}), do: Tensors.from_buffer(buffer)
  def handle(%Signal{handle: tensor}), do: tensor

  defp through(tensor, fun) do
    tensor
    |> Nx.devectorize(keep_names: false)
    |> fun.()
    |> Nx.vectorize(tensor.vectorized_axes)
  end

  defp split({name, value}), do: {name, value}
  defp split(name), do: {name, 0}

  defp integer!(number) when is_integer(number) and number in 0..0xFFFFFFFF, do: Nx.s64(number)

  defp integer!(%Nx.Tensor{shape: {}, type: {kind, _}} = tensor) when kind in [:s, :u],
    do: Nx.as_type(tensor, :s64)

  defp integer!(other) do
    raise ArgumentError,
          "expected a 32-bit unsigned integer or an integer scalar, got: #{inspect(other)}"
  end
end
