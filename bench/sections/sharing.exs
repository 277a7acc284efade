defmodule Bench.Remote do
  @moduledoc "What runs on the two nodes of the sharing benchmarks."

  alias EXLA.{Barrier, Shared}

  @spec time((-> term), pos_integer) :: float
  def time(fun, count) do
    fun.()
    {microseconds, _} = :timer.tc(fn -> Enum.each(1..count, fn _ -> fun.() end) end)
    microseconds / count / 1.0e6
  end

  @spec hand_over(node, pos_integer, pos_integer) :: float
  def hand_over(other, size, count) do
    with nil <- :persistent_term.get({:tensor, size}, nil) do
      :persistent_term.put(
        {:tensor, size},
        Nx.from_binary(:binary.copy(<<1>>, size), :u8, backend: {EXLA.Backend, shared: true})
      )
    end

    tensor = :persistent_term.get({:tensor, size})
    receiver = Node.spawn(other, __MODULE__, :receiver, [self(), size])

    step = fn ->
      send(receiver, Nx.to_pointer(tensor, mode: :ipc))
      1 = receive do: (last when is_integer(last) -> last)
    end

    tap(time(step, count), fn _ -> Process.exit(receiver, :kill) end)
  end

  @spec receiver(pid, pos_integer) :: no_return
  def receiver(sender, size) do
    receive do: (pointer ->
                   send(
                     sender,
                     Nx.to_number(Nx.from_pointer(EXLA.Backend, pointer, :u8, {size})[-1])
                   ))

    receiver(sender, size)
  end

  @spec erpc(node, pos_integer) :: float
  def erpc(other, count), do: time(fn -> :erpc.call(other, :erlang, :node, []) end, count)

  @doc "Waits at a barrier with the other node, again and again."
  @spec barrier(node, pos_integer) :: float
  def barrier(other, count) do
    pointer = Barrier.to_pointer(Barrier.new(2))
    request = :erpc.send_request(other, __MODULE__, :wait, [pointer, 1, count])
    tap(wait(pointer, 0, count), fn _ -> :erpc.receive_response(request) end)
  end

  @spec wait(Nx.Pointer.t(), 0 | 1, pos_integer) :: float
  def wait(pointer, rank, count) do
    member = Barrier.join(pointer, rank)
    time(fn -> :ok = Barrier.wait(member) end, count)
  end

  @doc "Publishes multiples of a tensor. Equal ones would be stored once."
  @spec publish_multiples(Shared.t(), pos_integer) :: Shared.t()
  def publish_multiples(handle, count) do
    {part} = Shared.open(handle)
    parts = for factor <- 1..count, do: Nx.multiply(part, factor)
    Shared.publish(List.to_tuple(parts), owner: Process.whereis(:shell))
  end

  @spec compute(Shared.t()) :: number
  def compute(handle) do
    :persistent_term.put(:model, Shared.open(handle))
    total = EXLA.jit(&Nx.reduce_max/1)

    :model
    |> :persistent_term.get()
    |> Tuple.to_list()
    |> Enum.sum_by(&Nx.to_number(total.(&1)))
  end
end

defmodule Bench.Sharing do
  @moduledoc "Tensors and barriers between OS processes."

  import Bench.Contest, only: [row: 3]

  alias Bench.{Contest, Nodes, Python, Report, Table}

  @spec run() :: term
  def run do
    row("sharing", "handing 256 MiB to another node", fn name ->
      ours = [large: {:hand_over, [256 * 2 ** 20]}, "ours at 1 MiB": {:hand_over, [2 ** 20]}]
      Report.timed(name, on_two_nodes(ours, "torch.multiprocessing": "hand_over"), 0.5)
    end)

    row("sharing", "a barrier between two nodes", fn name ->
      ours = [barrier: {:barrier, []}, "a round trip of :erpc": {:erpc, []}]
      result = on_two_nodes(ours, ["multiprocessing.Barrier": "barrier"], count: 2000)
      Report.timed(name, result, 0.1)
    end)

    row("sharing", "a round on a slot between Python processes", fn name ->
      time = fn library -> &Python.ask(["slots"], ["time", library, &1]) end

      peers = [
        "torch.multiprocessing": time.("torch"),
        "multiprocessing.shared_memory": time.("shared_memory")
      ]

      Report.timed(name, Contest.measure([exla: time.("exla")], peers, count: 2000), 0.5)
    end)

    row("sharing", "memory of 4 nodes sharing 1 GiB", &memory/1)
  end

  defp on_two_nodes(ours, peers, options \\ []) do
    [first, second] = nodes = Enum.map(Peer.start_connected(2), &Nodes.load/1)

    ours =
      for {label, {function, arguments}} <- ours,
          do:
            {label, &Peer.call(first, Bench.Remote, function, [second.node | arguments] ++ [&1])}

    peers =
      for {label, step} <- peers, do: {label, &Python.ask(["processes"], ["time", step, &1])}

    try do
      Contest.measure(ours, peers, options)
    after
      Enum.each(nodes, &Peer.stop/1)
    end
  end

  defp memory(name) do
    peers = for _ <- 1..4, do: Nodes.load(Peer.start())
    part = Nx.broadcast(1.0, {4096, 4096})

    proportional = fn ->
      Enum.sum_by(peers, fn peer ->
        [_, kib] = Regex.run(~r/^Pss:\s+(\d+)/m, File.read!("/proc/#{peer.os_pid}/smaps_rollup"))
        String.to_integer(kib) / 2 ** 20
      end)
    end

    # The nodes have compiled and run the program once before, so the plugin's own pages do not count.
    warm_up = EXLA.Shared.publish({part})
    for peer <- peers, do: Peer.call(peer, Bench.Remote, :compute, [warm_up])

    for peer <- peers do
      Peer.call(peer, :persistent_term, :erase, [:model]) &&
        Peer.call(peer, EXLA.Native, :collect_garbage, [])
    end

    Process.sleep(500)
    before = proportional.()

    # One of the four publishes, so that every page of the segment is counted among them.
    handle = Peer.call(hd(peers), Bench.Remote, :publish_multiples, [warm_up, 16])
    Peer.call(hd(peers), EXLA.Native, :collect_garbage, [])
    for peer <- peers, do: 136.0 = Peer.call(peer, Bench.Remote, :compute, [handle])
    growth = proportional.() - before
    Enum.each(peers, &Peer.stop/1)

    Report.figure(name, "#{Table.digits(growth)} GiB PSS", "one copy, 1 GiB", growth, 1.1)
  end
end
