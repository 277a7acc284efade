defmodule EXLA.Defn.Signature do
  @moduledoc false
  # Which parameters a program takes, and whose memory its results may have.

  alias EXLA.Defn.Options
  alias EXLA.Tensors

  @doc "Returns the positions of the parameters to keep, and options for the lowering."
  @spec choose([Nx.Tensor.t()], %{non_neg_integer => true}, [Nx.Tensor.t()], Options.t()) ::
          {[non_neg_integer], keyword}
  def choose(parameters, used, results, %Options{fill: true}) do
    # The slots come first, one for each result.
    kept =
      for {_, position} <- Enum.with_index(parameters),
          position < length(results) or used[position],
          do: position

    {kept, aliases: Enum.with_index(results, fn _, index -> {index, index} end)}
  end

  def choose(parameters, used, results, %Options{sharding: sharding}) do
    kept =
      for {_, position} = entry <- Enum.with_index(parameters),
          used[position] || donatable?(elem(entry, 0)),
          do: entry

    positions = Enum.map(kept, &elem(&1, 1))

    case sharding do
      nil ->
        {positions, aliases: donations(Enum.map(kept, &elem(&1, 0)), results)}

      # Captured tensors come last, and are whole on every device.
      {mesh, splits} ->
        {positions,
         sharding:
           {mesh, for({tensor, position} <- kept, do: Enum.at(splits, position) || whole(tensor))}}
    end
  end

  defp whole(tensor), do: List.duplicate([], tuple_size(Tensors.typespec(tensor).shape))

  defp donatable?(tensor), do: Map.get(tensor, :donatable?, false)

  # Among tensors of one type, the first donated parameter goes to the first result, and so on. That
  # pairs each part of a state with its own update.
  defp donations(parameters, results) do
    by_type =
      &Enum.group_by(&1, fn {tensor, _} -> Tensors.typespec(tensor) end, fn {_, index} ->
        index
      end)

    takers = by_type.(Enum.with_index(results))

    parameters
    |> Enum.with_index()
    |> Enum.filter(&donatable?(elem(&1, 0)))
    |> by_type.()
    |> Enum.flat_map(fn {typespec, givers} -> Enum.zip(givers, Map.get(takers, typespec, [])) end)
  end
end
