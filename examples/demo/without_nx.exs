defmodule Demo.Network do
  @moduledoc "A network with one hidden layer, as a graph with its gradient written out."

  import EXLA.Graph, only: [op: 2, op: 3]

  alias EXLA.{DeviceBuffer, Executable, Graph, Pointer, Typespec}

  defp f32(shape), do: Typespec.tensor({:f, 32}, shape)

  defp constant(values, shape) do
    Graph.constant(for(value <- values, into: <<>>, do: <<value::float-32-native>>), f32(shape))
  end

  defp compile(typespecs, fun), do: Executable.compile(Graph.build(typespecs, fun), client: :host)

  # The third column is the bias.
  defp inputs, do: constant([0, 0, 1, 0, 1, 1, 1, 0, 1, 1, 1, 1], {4, 3})

  defp forward(hidden, output) do
    activations = op(:tanh, [op(:dot, [inputs(), hidden])])
    {activations, op(:dot, [activations, output])}
  end

  defp step(hidden, output) do
    {activations, predictions} = forward(hidden, output)

    error =
      op(:multiply, [
        op(:subtract, [predictions, constant([0, 1, 1, 0], {4})]),
        constant([0.05], {})
      ])

    slope = op(:subtract, [constant([1], {}), op(:multiply, [activations, activations])])
    inner = op(:multiply, [op(:dot, [error, output], contract_axes: {[], []}), slope])
    descend = &op(:subtract, [&1, op(:dot, [&2, &3], contract_axes: {[0], [0]})])
    [descend.(hidden, inputs(), inner), descend.(output, activations, error)]
  end

  @spec train(pos_integer) :: [DeviceBuffer.t()]
  def train(steps) do
    initial = fn ->
      [constant(for(n <- 0..23, do: :math.sin(n * n)), {3, 8}), Graph.constant(0, f32({8}))]
    end

    step = compile([f32({3, 8}), f32({8})], &step/2)

    Enum.reduce(1..steps, Executable.run(compile([], initial), []), fn _, weights ->
      Executable.run(step, weights)
    end)
  end

  @spec predict([DeviceBuffer.t()]) :: [float]
  def predict(weights) do
    [result] =
      weights
      |> Enum.map(& &1.typespec)
      |> compile(&elem(forward(&1, &2), 1))
      |> Executable.run(weights)

    for <<value::float-32-native <- DeviceBuffer.read(result)>>, do: value
  end

  @spec share([DeviceBuffer.t()]) :: [{Pointer.t(), Typespec.t()}]
  def share(weights), do: Enum.map(weights, &{Pointer.export(&1, mode: :ipc), &1.typespec})

  @spec predict_shared([{Pointer.t(), Typespec.t()}]) :: [float]
  def predict_shared(pointers) do
    predict(
      for {pointer, typespec} <- pointers, do: Pointer.import(pointer, typespec, client: :host)
    )
  end
end
