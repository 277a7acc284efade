defmodule EXLA.Backend.Folds do
  @moduledoc false
  # Reductions by an Elixir function. It is compiled if it can be traced. One that needs real values,
  # as those of Nx.Defn.Evaluator do, is called for each element instead.

  alias EXLA.Backend.{Jit, Placement}
  alias Nx.Tensor

  @spec reduce(Tensor.t(), Tensor.t(), Tensor.t(), keyword, function) :: Tensor.t()
  def reduce(%Tensor{type: type} = out, tensor, initial, options, fun) do
    fold = fn {x, initial} -> Nx.reduce(x, initial, [type: type] ++ options, fun) end

    with :untraceable <- compiled(out, fold, [tensor, initial]) do
      axes = Enum.sort(options[:axes] || Nx.axes(tensor))

      rows =
        tensor
        |> Nx.transpose(axes: (Nx.axes(tensor) -- axes) ++ axes)
        |> Nx.reshape({Nx.size(out), :auto})

      fold_rows(out, rows, initial, fun)
    end
  end

  @spec window_reduce(Tensor.t(), Tensor.t(), Tensor.t(), tuple, keyword, function) :: Tensor.t()
  def window_reduce(out, tensor, initial, window, options, fun) do
    fold = fn {x, initial} -> Nx.window_reduce(x, initial, window, options, fun) end

    with :untraceable <- compiled(out, fold, [tensor, initial]) do
      padded = Nx.pad(tensor, initial, for({low, high} <- options[:padding], do: {low, high, 0}))
      spans = Enum.zip_with(Tuple.to_list(out.shape), options[:strides], &((&1 - 1) * &2 + 1))

      offsets =
        for {size, dilation} <- Enum.zip(Tuple.to_list(window), options[:window_dilations]),
            reduce: [[]] do
          prefixes ->
            for prefix <- prefixes, step <- 0..(size - 1), do: prefix ++ [step * dilation]
        end

      columns =
        for offset <- offsets do
          padded |> Nx.slice(offset, spans, strides: options[:strides]) |> Nx.reshape({:auto})
        end

      fold_rows(out, Nx.stack(columns, axis: 1), initial, fun)
    end
  end

  defp compiled(out, fold, arguments) do
    with {:ok, result} <- Jit.trace_and_run(fold, arguments), do: %{out | data: result.data}
  end

  defp fold_rows(%Tensor{type: type} = out, %Tensor{shape: {count, length}} = rows, initial, fun) do
    Nx.with_default_backend({EXLA.Backend, Placement.of([rows, initial])}, fn ->
      fold = fn row -> Enum.reduce(0..(length - 1), initial, &fun.(rows[[row, &1]], &2)) end
      results = for row <- 0..(count - 1), do: row |> fold.() |> Nx.as_type(type)

      result =
        results |> Nx.stack() |> Nx.reshape(out.shape) |> Nx.backend_copy(Nx.default_backend())

      %{out | data: result.data}
    end)
  end
end
