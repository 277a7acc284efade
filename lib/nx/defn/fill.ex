defmodule EXLA.Defn.Fill do
  @moduledoc false
  # Gives a function its slots as a first argument, whose memory its results can then be given.

  @doc "Returns a function of the slots and of a tuple of tensors, and that tuple."
  @spec wrap(function, list) :: {(term, tuple -> term), tuple}
  def wrap(fun, arguments) do
    # As in `Nx.Defn.jit/2`, lists and functions are not tensors but part of the program.
    fixed = Enum.map(arguments, &if(is_list(&1) or is_function(&1), do: {&1}))
    tensors = for {argument, nil} <- Enum.zip(arguments, fixed), do: argument

    filling = fn slots, tensors ->
      {arguments, []} =
        Enum.map_reduce(fixed, Tuple.to_list(tensors), fn
          nil, [tensor | rest] -> {tensor, rest}
          {argument}, rest -> {argument, rest}
        end)

      check_fits!(apply(fun, arguments), slots)
    end

    {filling, List.to_tuple(tensors)}
  end

  defp check_fits!(result, slots) do
    unless Nx.compatible?(result, slots) do
      raise ArgumentError,
            "the function returns #{inspect(Nx.to_template(result))}, which does not fit #{inspect(Nx.to_template(slots))}"
    end

    result
  end
end
