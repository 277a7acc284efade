# Trains one model on 2 and on 4 nodes. Each node writes the gradient of its share of the data into
# its slot, and after a barrier adds up all of the slots.
#
#     make run SCRIPT=examples/data_parallel.exs

Code.require_file("support/peer.exs", __DIR__)

worker =
  defmodule DataParallel.Worker do
    @moduledoc "One node's part of the training."

    import Nx.Defn

    alias EXLA.{Barrier, Shared}

    @rows 256
    @shape {8, 16}

    @spec template() :: Nx.Tensor.t()
    def template, do: Nx.template(@shape, :f32)

    defn data do
      {x, _key} = Nx.Random.normal(Nx.Random.key(1), shape: {@rows, 8})
      {x, Nx.sin(Nx.sum(x, axes: [1]) / 2)}
    end

    defn loss(weights, x, y),
      do: Nx.sum((Nx.sum(Nx.tanh(Nx.dot(x, weights)), axes: [1]) - y) ** 2) / @rows

    defn gradient(weights, x, y), do: grad(weights, &loss(&1, x, y))

    @doc "Returns the final weights, and the loss on all of the data before and after."
    @spec train(EXLA.Pointer.t(), [Nx.Pointer.t()], non_neg_integer) :: {[float], float, float}
    def train(barrier, pointers, rank) do
      Nx.default_backend({EXLA.Backend, client: :host})
      default_options(compiler: EXLA, client: :host)
      member = Barrier.join(barrier, rank)
      slots = Enum.map(pointers, &Nx.from_pointer(Nx.default_backend(), &1, :f32, @shape))

      {x, y} = data()

      share =
        for part <- [x, y], do: part |> Nx.to_batched(div(@rows, length(slots))) |> Enum.at(rank)

      initial = Nx.divide(Nx.sin(Nx.iota(@shape)), 10)

      trained =
        Enum.reduce(1..300, initial, fn _, weights ->
          Shared.fill(Enum.at(slots, rank), &gradient/3, [weights | share])
          :ok = Barrier.wait(member)
          total = Enum.reduce(slots, 0, &Nx.add/2)
          # Nobody may overwrite a slot until everyone has read it.
          :ok = Barrier.wait(member)
          Nx.subtract(weights, Nx.multiply(total, 0.02))
        end)

      {Nx.to_flat_list(trained), Nx.to_number(loss(initial, x, y)),
       Nx.to_number(loss(trained, x, y))}
    end
  end

train = fn count ->
  slots = for _ <- 1..count, do: EXLA.Shared.slot(DataParallel.Worker.template())
  pointers = Enum.map(slots, &Nx.to_pointer(&1, mode: :ipc, lease: :infinity))
  barrier = EXLA.Barrier.to_pointer(EXLA.Barrier.new(count), lease: :infinity)

  on_new_node = fn rank ->
    peer = Peer.load(Peer.start(), worker)

    tap(Peer.call(peer, DataParallel.Worker, :train, [barrier, pointers, rank]), fn _ ->
      Peer.stop(peer)
    end)
  end

  results =
    Task.await_many(
      for(rank <- 0..(count - 1), do: Task.async(fn -> on_new_node.(rank) end)),
      :infinity
    )

  Enum.each([barrier | pointers], &EXLA.Pointer.release/1)
  [result] = Enum.uniq(results)
  result
end

{expected, first, last} = train.(1)
IO.puts("1 node: the loss fell from #{Float.round(first, 4)} to #{Float.round(last, 4)}")
last < first / 2 || raise "the model has not learned"

for count <- [2, 4] do
  {weights, _, last} = train.(count)
  difference = weights |> Enum.zip_with(expected, &abs(&1 - &2)) |> Enum.max()

  IO.puts(
    "#{count} nodes: loss #{Float.round(last, 4)}, and no weight differs by more than #{difference}"
  )

  difference < 1.0e-4 || raise "the result differs from one node's"
end
