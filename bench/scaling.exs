work =
  defmodule Bench.Scaling.Work do
    @moduledoc "Work that grows with `count`. It runs on a fresh node, so that its peak is its own."

    alias EXLA.{Graph, Shared, Typespec}

    @doc "The seconds that it takes, and the KiB by which resident memory peaks."
    @spec measure(atom, pos_integer) :: {float, integer}
    def measure(name, count) do
      Nx.global_default_backend(EXLA.Backend)
      prepare(name, 40).()
      File.write!("/proc/self/clear_refs", "5")
      before = resident("VmRSS")
      fun = prepare(name, count)
      {Enum.min(for _ <- 1..3, do: elem(:timer.tc(fun), 0)) / 1.0e6, resident("VmHWM") - before}
    end

    defp resident(field) do
      [_, kib] = Regex.run(~r/#{field}:\s+(\d+)/, File.read!("/proc/self/status"))
      String.to_integer(kib)
    end

    defp tensors(count), do: for(n <- 1..count, do: Nx.broadcast(n, {256}))

    defp prepare(:graph, count) do
      chain = &Enum.reduce(1..count, &1, fn _, x -> Graph.op(:negate, [x]) end)
      fn -> Graph.to_stablehlo(Graph.build([Typespec.tensor({:f, 32}, {8})], chain)) end
    end

    defp prepare(:container, count) do
      container = Map.new(Enum.with_index(tensors(count), &{&2, &1}))
      fn -> container |> Shared.publish() |> tap(&Shared.open/1) |> Shared.release() end
    end

    defp prepare(:exports, count),
      do: fn -> Enum.map(tensors(count), &Nx.to_pointer(&1, mode: :ipc, lease: 0)) end

    defp prepare(:concatenate, count), do: fn -> Nx.concatenate(tensors(count)) end

    defp prepare(:cumulative_sum, count) do
      {fun, x} = {EXLA.jit(&Nx.cumulative_sum/1), Nx.iota({count})}
      fn -> fun.(x) end
    end
  end

:persistent_term.put(Bench.Scaling.Work, work)

defmodule Bench.Scaling do
  @moduledoc "Ten times the usual size, against ten times the usual time."

  import Bench

  alias Bench.Scaling.Work

  @spec run() :: term
  def run do
    for {name, what, usual} <- [
          {:graph, "nodes of a graph", 10_000},
          {:container, "tensors of a container", 1000},
          {:exports, "live exports", 1000},
          {:concatenate, "operands of an op", 2000},
          {:cumulative_sum, "elements of a compiled scan", 2_000_000}
        ],
        label = "scaling: #{10 * usual} #{what}",
        wanted?(label) do
      [{small, little}, {large, much}] =
        for count <- [usual, 10 * usual], do: on_fresh_node(name, count)

      memory = "peak #{digits(much / 1024)} MiB, against 10 × #{digits(little / 1024)} MiB"

      row(
        label,
        "#{digits(large * 1000)} ms",
        "10 × #{digits(small * 1000)} ms",
        large / small / 10,
        2.0,
        memory
      )
    end
  end

  defp on_fresh_node(name, count) do
    peer = Peer.load(Peer.start(), :persistent_term.get(Work))
    tap(Peer.call(peer, Work, :measure, [name, count]), fn _ -> Peer.stop(peer) end)
  end
end
