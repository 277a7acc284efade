defmodule EXLA.HeapTest do
  # What compiling and computing do to the heap of the process that asks for them.
  use EXLA.Test.NxCase, async: true

  import Peer, only: [on: 2]

  defp off_heap_floor, do: elem(Process.info(self(), :min_bin_vheap_size), 1)

  test "there is more room for off-heap bytes while tracing, and only then" do
    {held, before} = {:binary.copy(<<1>>, 8_000_000), off_heap_floor()}
    :erlang.garbage_collect()

    fail = fn _ -> throw(off_heap_floor()) end
    assert 8 * catch_throw(EXLA.jit_apply(fail, [1])) >= 2 * byte_size(held)
    assert off_heap_floor() == before
  end

  test "a large result takes the memory of one that has just died, eagerly and compiled" do
    peaks =
      on start_peer(args: ~w(+S 1)) do
        x = Nx.iota({1024, 1024}, backend: EXLA.Backend)

        for negate <- [&Nx.negate/1, EXLA.jit(&Nx.negate/1)] do
          EXLA.Test.Helpers.in_process(fn -> negate.(x) && :ok end)
          EXLA.Native.collect_garbage()
          EXLA.Client.reset_peak_memory(:host)
          EXLA.Test.Helpers.in_process(fn -> Enum.each(List.duplicate(x, 50), negate) end)
          div(EXLA.Client.get_memory_statistics(:host).peak, Nx.byte_size(x))
        end
      end

    # These are `x`, the last result and the next.
    assert peaks == [3, 3]
  end

  test "the heaps that a large trace has outgrown go back to the system" do
    {grown, after_trimming} =
      on start_peer(args: ~w(+S 1)) do
        resident = fn ->
          [_, size] = Regex.run(~r/RssAnon:\s+(\d+)/, File.read!("/proc/self/status"))
          div(String.to_integer(size), 1024)
        end

        outgrow = fn ->
          length(Enum.to_list(1..4_000_000))
          for _ <- 1..3, do: :erlang.garbage_collect()
        end

        live = Enum.to_list(1..200_000)
        idle = resident.()
        grown = EXLA.Defn.Heap.calmly(fn -> outgrow.() && resident.() end)
        tap({grown - idle, resident.() - idle}, fn _ -> length(live) end)
      end

    assert grown > 40
    assert after_trimming < grown / 2
  end
end
