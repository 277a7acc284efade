defmodule EXLA.Exported do
  @moduledoc false
  # Programs that were written elsewhere, as functions on tensors.

  alias EXLA.{DeviceBuffer, Executable, Native, NIF, Tensors}

  @max_arity 32

  @doc "With more than #{@max_arity} parameters, the function takes them as one list."
  @spec to_function(Executable.t()) :: function
  def to_function(%Executable{parameters: parameters} = executable),
    do: wrap(length(parameters), &run(executable, &1))

  for arity <- 0..@max_arity, arguments = Macro.generate_arguments(arity, __MODULE__) do
    defp wrap(unquote(arity), fun),
      do: fn unquote_splicing(arguments) -> fun.(unquote(arguments)) end
  end

  defp wrap(_arity, fun), do: fun

  defp run(%{parameters: parameters, client_name: client} = executable, arguments) do
    expected = Stream.concat(parameters, Stream.cycle([nil]))

    buffers =
      Enum.zip_with(arguments, expected, fn argument, parameter ->
        buffer = argument |> Nx.to_tensor() |> Nx.devectorize() |> Tensors.to_buffer(client)

        if match?(%{type: {:pred, 8}}, parameter),
          do: convert(buffer, {:u, 8}, {:pred, 8}),
          else: buffer
      end)

    results = Executable.run(executable, buffers)

    case Enum.map(results, &Tensors.from_buffer(convert(&1, {:pred, 8}, {:u, 8}))) do
      [result] -> result
      results -> List.to_tuple(results)
    end
  end

  defp convert(%DeviceBuffer{typespec: %{type: from} = typespec} = buffer, from, to) do
    [native] =
      Native.call!(&NIF.eager(&1, :as_type, [DeviceBuffer.operand(buffer)], to, nil, nil))

    DeviceBuffer.new(native, %{typespec | type: to})
  end

  defp convert(buffer, _from, _to), do: buffer
end
