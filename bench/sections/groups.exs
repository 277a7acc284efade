defmodule Bench.Groups do
  @moduledoc "`EXLA.Group` against gloo. Each side's time is that of its slowest rank."

  alias Bench.{Contest, Nodes, Options, Python, Report, Timing}
  alias EXLA.Group

  # Each has its name, its operation, its elements of f32, and the calls in a turn.
  @rows [
    {"an all-reduce of 4 KiB", :all_reduce, 2 ** 10, 100},
    {"an all-reduce of 4 MiB", :all_reduce, 2 ** 20, 10},
    {"an all-reduce of 64 MiB", :all_reduce, 2 ** 24, 2},
    {"a broadcast of 4 MiB", :broadcast, 2 ** 20, 10},
    {"an all-gather of 4 MiB", :all_gather, 2 ** 20, 10}
  ]

  @spec run() :: term
  def run do
    for ranks <- [2, 4] do
      rows =
        for {label, operation, elements, count} <- @rows,
            name = "#{label} on #{ranks} nodes",
            Options.wanted?("groups: #{name}"),
            do: {name, operation, elements, count}

      if rows != [], do: with_ranks(ranks, &for(row <- rows, do: row(row, &1, &2)))
    end
  end

  defp with_ranks(ranks, fun) do
    python = unless Options.on?(:ours), do: Python.start(["collectives", "#{ranks}"])
    nodes = for _ <- 1..ranks, do: Nodes.load(Peer.start())

    try do
      fun.(nodes, python)
    after
      Enum.each(nodes, &Peer.stop/1)
      if python, do: Python.stop(python)
    end
  end

  # Ours leaves its argument as it is. gloo overwrites it, or a result that it is given.
  defp row({name, operation, elements, count}, nodes, python) do
    ours = fn count ->
      group = [name: "bench/#{System.pid()}-#{System.unique_integer()}", size: length(nodes)]
      time = &Peer.call(&1, __MODULE__, :time, [[rank: &2] ++ group, operation, elements, count])
      tasks = Enum.with_index(nodes, &Task.async(fn -> time.(&1, &2) end))
      Enum.max(Task.await_many(tasks, :infinity))
    end

    peers =
      for {label, in_place?} <- [gloo: true, "gloo on a copy": false],
          in_place? or operation == :all_reduce,
          do: {label, &Python.ask(python, ["time", operation, elements, in_place?, &1])}

    Contest.row("groups", name, fn name ->
      result = Contest.measure([{operation, ours}], peers, count: count, rounds: 7)
      Report.timed(name, result, if(operation == :all_reduce, do: 0.25, else: 1.0))
    end)
  end

  @doc "Runs on each node."
  @spec time(keyword, atom, pos_integer, pos_integer) :: float
  def time(options, operation, elements, count) do
    {name, options} = Keyword.pop!(options, :name)
    %{rank: rank, size: size} = group = Group.join(name, options)
    values = Nx.broadcast(Nx.tensor(rank + 1.0, backend: EXLA.Backend), {elements})
    step = fn -> apply(Group, operation, [group, values]) end
    1 = Nx.to_number(Nx.all(Nx.equal(step.(), expected(operation, size))))
    Timing.time(step, 2)
    Group.barrier(group)
    Timing.time(step, count)
  end

  defp expected(:all_reduce, size), do: size * (size + 1) / 2
  defp expected(:broadcast, _size), do: 1
  defp expected(:all_gather, size), do: Nx.add(Nx.iota({size, 1}), 1)
end
