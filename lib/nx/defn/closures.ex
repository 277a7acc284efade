defmodule EXLA.Defn.Closures do
  @moduledoc false
  # A closure over a whole Axon model can be megabytes, and hashing it for the cache can take longer
  # than the model. So a digest stands for a large closure, and each process remembers its last few.

  alias EXLA.{Native, NIF}
  alias Nx.Tensor

  @large_from 2_000
  @remembered 4
  # Remembering a closure keeps it alive, which must not cost much memory.
  @remembered_up_to 32 * 1024 * 1024

  @doc """
  What stands for `fun` in a key: itself or its digest. There is nothing if it holds an expression,
  a device tensor or a pad, which a key must describe instead. This runs on every call.
  """
  @spec key(function) :: function | {__MODULE__, binary} | nil
  def key(fun) do
    known = Process.get(__MODULE__, [])

    with nil <- recall(known, fun) do
      case count(fun, 0) do
        nil -> nil
        parts when parts < @large_from -> fun
        _ -> digest(fun, known)
      end
    end
  end

  # Comparing a term with itself takes no time, however large it is.
  defp recall([{fun, digest} | _], fun), do: digest
  defp recall([_ | rest], fun), do: recall(rest, fun)
  defp recall([], _fun), do: nil

  defp digest(fun, known) do
    bytes = :erlang.term_to_iovec(fun)
    digest = {__MODULE__, Native.unwrap!(NIF.digest(bytes))}

    if IO.iodata_length(bytes) <= @remembered_up_to,
      do: Process.put(__MODULE__, Enum.take([{fun, digest} | known], @remembered))

    digest
  end

  defp count(_term, nil), do: nil
  defp count([head | tail], parts), do: count(tail, count(head, parts + 1))
  defp count(%Tensor{data: %{__struct__: Nx.Defn.Expr}}, _parts), do: nil
  defp count(%Tensor{data: %{__struct__: EXLA.Backend}}, _parts), do: nil
  defp count(%Tensor{}, parts), do: parts
  defp count(%EXLA.Signal{}, _parts), do: nil
  defp count(tuple, parts) when is_tuple(tuple), do: count(Tuple.to_list(tuple), parts)

  defp count(map, parts) when is_map(map),
    do: count(:maps.values(map), count_keys(:maps.keys(map), parts))

  defp count(fun, parts) when is_function(fun),
    do: count(elem(:erlang.fun_info(fun, :env), 1), parts)

  defp count(_other, parts), do: parts

  defp count_keys([key | rest], parts) when is_atom(key), do: count_keys(rest, parts)
  defp count_keys(keys, parts), do: count(keys, parts)
end
