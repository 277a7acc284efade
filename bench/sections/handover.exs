defmodule Bench.Handover do
  @moduledoc "Two nodes on one device: a round on a slot, and an all-reduce in compiled code."

  import Nx.Defn

  alias Bench.{Contest, Nodes, Python, Report, Timing}
  alias EXLA.{Group, Shared, Signal}

  @frame {256, 256}
  @elements 2 ** 24

  @spec run(boolean) :: term
  def run(with_torch?) do
    Nodes.with_node(fn first -> Nodes.with_node(&rows([first, &1], with_torch?)) end)
  end

  defp rows(nodes, with_torch?) do
    Contest.row("handover", "a round on a slot of 256 KiB", fn name ->
      channel = Shared.publish({slot(@frame), Signal.new({1})})
      torch = ["torch.multiprocessing": &Python.ask(["gpu_slots"], ["time", &1])]
      ours = [exla: slowest(nodes, :time_rounds, channel)]
      result = Contest.measure(ours, if(with_torch?, do: torch, else: []), count: 500)
      Report.timed(name, result, 0.5)
    end)

    # Each of the two ranks must at least copy its tensor out, and the result in.
    Contest.row("handover", "an all-reduce of 64 MiB", fn name ->
      {slot, tensor} =
        {slot({@elements}), Nx.iota({@elements}, type: :f32, backend: EXLA.Backend)}

      copies = Timing.local(fn -> for _ <- 1..4, do: Shared.write(slot, tensor) end)
      ours = [exla: slowest(nodes, :time_all_reduce, "bench/#{System.pid()}")]
      Report.timed(name, Contest.measure(ours, ["its four copies": copies], count: 5), 2.0)
    end)
  end

  defp slot(shape),
    do: Shared.slot(Nx.template(shape, :f32), client: EXLA.Client.default_name())

  defp slowest(nodes, function, shared) do
    fn count ->
      time = &Peer.call(&1, __MODULE__, function, [&2, shared, count])
      tasks = Enum.with_index(nodes, &Task.async(fn -> time.(&1, &2) end))
      Enum.max(Task.await_many(tasks, :infinity))
    end
  end

  @doc "Runs on each node. Rank 0 makes the frames, and rank 1 sums them."
  @spec time_rounds(0 | 1, Shared.t(), pos_integer) :: float
  def time_rounds(rank, channel, count) do
    {slot, pad} = Shared.open(channel)
    {ref, ones} = {Shared.ref(slot), ones(@frame)}
    compiled = EXLA.jit(if rank == 0, do: &produce/3, else: &consume/3)
    step = fn -> compiled.(ref, pad, ones) end
    true = Nx.to_number(step.()) == 2 * Nx.size(@frame) ** rank
    time(step, count)
  end

  defnp produce(slot, pad, ones) do
    frame = Shared.store(slot, Signal.wait(pad, [0], value: 0, after: ones[0][0]) + ones)
    Signal.signal(pad, [0], value: 1, after: frame[0][0])
  end

  defnp consume(slot, pad, ones) do
    frame = Shared.load(slot, after: Signal.wait(pad, [0], value: 1, after: ones[0][0]))
    Signal.signal(pad, [0], value: 0, after: Nx.sum(frame))
  end

  @doc "Runs on each node."
  @spec time_all_reduce(0 | 1, String.t(), pos_integer) :: float
  def time_all_reduce(rank, name, count) do
    {group, ones} = {Group.join(name, rank: rank, size: 2), ones({@elements})}
    compiled = EXLA.jit(&Group.all_reduce(&1, &2))
    step = fn -> compiled.(group, ones) end
    1 = Nx.to_number(Nx.all(Nx.equal(step.(), 2)))
    Group.barrier(group)
    time(step, count)
  end

  # A GPU queues the calls, so the last result is waited for.
  defp time(step, count) do
    wait = &EXLA.DeviceBuffer.read(&1.data.buffer, count: 0)
    Timing.time(fn -> wait.(Enum.reduce(1..count, nil, fn _, _ -> step.() end)) end, 1) / count
  end

  defp ones(shape), do: Nx.add(Nx.broadcast(Nx.tensor(0.0, backend: EXLA.Backend), shape), 1)
end
