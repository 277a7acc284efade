remote =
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

    @doc "Runs `function` on both nodes at once."
    @spec together(node, atom, pos_integer) :: float
    def together(other, function, count) do
      slots = for _ <- 1..2, do: Shared.slot(Nx.template({1_048_576}, :f32))

      pointers =
        {Barrier.to_pointer(Barrier.new(2)),
         Enum.map(slots, &Nx.to_pointer(&1, mode: :ipc, lease: 2_000))}

      request = :erpc.send_request(other, __MODULE__, function, [pointers, 1, count])

      tap(apply(__MODULE__, function, [pointers, 0, count]), fn _ ->
        :erpc.receive_response(request)
      end)
    end

    @spec barrier(tuple, 0 | 1, pos_integer) :: float
    def barrier({barrier, _slots}, rank, count) do
      member = Barrier.join(barrier, rank)
      time(fn -> :ok = Barrier.wait(member) end, count)
    end

    @spec all_reduce(tuple, 0 | 1, pos_integer) :: float
    def all_reduce({barrier, slots}, rank, count) do
      member = Barrier.join(barrier, rank)

      [first, second] =
        slots = Enum.map(slots, &Nx.from_pointer(EXLA.Backend, &1, :f32, {1_048_576}))

      values = Nx.broadcast(Nx.tensor(rank + 1.0, backend: EXLA.Backend), first)

      step = fn ->
        Shared.write(Enum.at(slots, rank), values)
        :ok = Barrier.wait(member)
        sum = Nx.add(first, second)
        :ok = Barrier.wait(member)
        sum
      end

      3.0 = Nx.to_number(step.()[-1])
      time(step, count)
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

:persistent_term.put(Bench.Remote, remote)

defmodule Bench.Sharing do
  @moduledoc "Tensors and barriers between OS processes."

  import Bench

  @spec run() :: term
  def run do
    if Enum.any?(["sharing: hand", "sharing: barrier", "sharing: all-reduce"], &wanted?/1),
      do: two_nodes()

    if wanted?("sharing: memory"), do: memory()
  end

  defp load(peer), do: Peer.load(peer, :persistent_term.get(Bench.Remote))

  defp two_nodes do
    [first, second] = peers = Enum.map(Peer.start_connected(2), &load/1)

    ours = fn function, arguments ->
      &Peer.call(first, Bench.Remote, function, [second.node | arguments] ++ [&1])
    end

    python = fn name -> &ask("processes", [name, &1]) end

    [large, torch, small] =
      measure(
        ours: ours.(:hand_over, [256 * 2 ** 20]),
        "torch.multiprocessing": python.("hand_over"),
        "1 MiB": ours.(:hand_over, [2 ** 20])
      )

    report("sharing: hand over 256 MiB", [large, torch, small], 0.5)

    [barrier, erpc, multiprocessing] =
      measure(
        [
          ours: ours.(:together, [:barrier]),
          ":erpc": ours.(:erpc, []),
          "multiprocessing.Barrier": python.("barrier")
        ],
        count: 2000
      )

    report("sharing: barrier, against a message", [barrier, erpc], 0.1)
    report("sharing: barrier, against Python", [barrier, multiprocessing], 0.1)

    report(
      "sharing: all-reduce of 4 MiB",
      measure([ours: ours.(:together, [:all_reduce]), gloo: python.("all_reduce")], count: 40),
      1.0
    )

    Enum.each(peers, &Peer.stop/1)
  end

  defp memory do
    peers = for _ <- 1..4, do: load(Peer.start())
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
    publish =
      "EXLA.Shared.publish(Tuple.duplicate(elem(EXLA.Shared.open(warm_up), 0), 16), owner: Process.whereis(:shell))"

    {handle, _} = Peer.call(hd(peers), Code, :eval_string, [publish, [warm_up: warm_up]])
    for peer <- peers, do: 16.0 = Peer.call(peer, Bench.Remote, :compute, [handle])
    growth = proportional.() - before
    Enum.each(peers, &Peer.stop/1)

    row(
      "sharing: memory of 4 nodes on 1 GiB",
      "#{digits(growth)} GiB PSS",
      "one copy, 1 GiB",
      growth,
      1.1
    )
  end
end
