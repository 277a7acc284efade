defmodule EXLA.Backend.Eager do
  @moduledoc false
  # One op, in one call to the NIF.

  alias EXLA.{Native, NIF, Op, Tensors}
  alias Nx.Tensor

  @spec run(Tensor.t(), {Op.t(), list}) :: Tensor.t()
  def run(out, {op, operands}),
    do: run_native(out, op, Enum.map(operands, &Tensors.operand/1), nil)

  @spec run_native(Tensor.t(), Op.t(), list, tuple | nil) :: Tensor.t()
  def run_native(%Tensor{type: {_, bits} = type} = out, op, operands, place) do
    shape = if out.vectorized_axes == [], do: out.shape

    [native] =
      case NIF.eager(nil, op, operands, type, shape, place) do
        {:ok, natives} ->
          natives

        first ->
          first
          |> Native.settle(&NIF.eager(&1, op, operands, type, shape, place))
          |> Native.unwrap!()
      end

    Native.recycle(div(Tuple.product(out.shape) * bits, 8))
    Tensors.from_native(out, native)
  end

  @doc "Runs an op that may have several results."
  @spec run_many([Tensor.t()], Nx.Type.t(), {Op.t(), list}) :: [Tensor.t()]
  def run_many([first | _] = outs, type, {op, operands}) do
    {operands, shape} = {Enum.map(operands, &Tensors.operand/1), Tensors.typespec(first).shape}

    Enum.zip_with(
      outs,
      Native.call!(&NIF.eager(&1, op, operands, type, shape, nil)),
      &Tensors.from_native/2
    )
  end
end
