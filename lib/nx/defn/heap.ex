defmodule EXLA.Defn.Heap do
  @moduledoc false
  # In a process that holds many off-heap bytes, such as a model's weights, the BEAM makes every
  # other collection a full one. Tracing and lowering collect dozens of times.

  alias EXLA.NIF

  @large_heap 256 * 1024

  @doc "Runs `fun` with room for twice the off-heap bytes that the process holds now."
  @spec calmly((-> result)) :: result when result: term
  def calmly(fun) do
    [garbage_collection_info: heap, min_bin_vheap_size: previous] =
      Process.info(self(), [:garbage_collection_info, :min_bin_vheap_size])

    held = heap[:bin_vheap_size] + heap[:bin_old_vheap_size]
    Process.flag(:min_bin_vheap_size, max(previous, 2 * held))

    try do
      fun.()
    after
      Process.flag(:min_bin_vheap_size, previous)
      trim()
    end
  end

  # The heaps that a large trace has outgrown would stay resident while the program first runs.
  defp trim do
    with {:total_heap_size, words} when words >= @large_heap <-
           Process.info(self(), :total_heap_size) do
      NIF.memory_trim_dirty()
      NIF.memory_trim_scheduler()
    end
  end
end
