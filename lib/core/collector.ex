defmodule EXLA.Collector do
  @moduledoc false
  # The BEAM collects a process only while it runs, so an idle one keeps its dead tensors for ever.
  # While large tensors exist, this collects the processes that have run since it last did. It spaces
  # its sweeps by what they cost, so that a node with many processes is swept seldom.

  use GenServer

  alias EXLA.{Native, NIF}

  @mib 1024 * 1024
  # Less than this is not worth a sweep, even if all of it is garbage.
  @negligible 128 * @mib
  @tick 1000
  # Destructors run a moment after a collection, as work of the schedulers' own.
  @settle 50

  # Estimates, in milliseconds. A clock would count the time that busy processes make a sweep wait.
  @cost_of_process 0.003
  @cost_of_word 0.000005

  @spec start_link(term) :: GenServer.on_start()
  def start_link(_), do: GenServer.start_link(__MODULE__, nil, name: Native.collector())

  @impl true
  def init(nil) do
    Process.send_after(self(), :tick, @tick)

    {:ok,
     %{swept_at: now(), cost: 0, lowest: 0, highest: 0, last: 0, reductions: %{}, alerted?: false}}
  end

  @impl true
  def handle_info(:tick, state) do
    Process.send_after(self(), :tick, @tick)
    {:noreply, state |> trim() |> look()}
  end

  def handle_info(:pressure, state) do
    state.alerted? || Process.send_after(self(), :settled, @settle)
    {:noreply, %{state | alerted?: true}}
  end

  def handle_info(:settled, state), do: {:noreply, look(%{state | alerted?: false})}
  def handle_info(_other, state), do: {:noreply, state}

  defp look(state) do
    held = held()
    state = %{state | lowest: min(state.lowest, held), highest: max(state.highest, held)}
    grown? = held > 1.5 * state.lowest + @negligible / 2
    pause = if grown?, do: 10 * state.cost, else: max(1.5 * @tick, 100 * state.cost)

    cond do
      held < @negligible -> %{state | reductions: %{}}
      now() - state.swept_at < pause -> state
      true -> sweep(state, held)
    end
  end

  defp sweep(state, held) do
    processes = Process.list() -- [self()]

    due =
      for pid <- processes,
          [reductions: count, total_heap_size: words] <- [
            Process.info(pid, [:reductions, :total_heap_size])
          ],
          count != state.reductions[pid] and Native.worth_collecting?(words, held),
          do: {pid, words}

    tag = make_ref()
    for {pid, _words} <- due, do: :erlang.garbage_collect(pid, async: {tag, pid})

    collected =
      for _ <- due, into: %{} do
        receive do
          {:garbage_collect, {^tag, pid}, _alive?} ->
            {pid, with({:reductions, count} <- Process.info(pid, :reductions), do: count)}
        end
      end

    words = due |> Enum.map(&elem(&1, 1)) |> Enum.sum()
    cost = length(processes) * @cost_of_process + words * @cost_of_word
    reductions = state.reductions |> Map.take(processes) |> Map.merge(collected)
    %{state | swept_at: now(), cost: cost, lowest: held, reductions: reductions}
  end

  # Once much has been freed and nothing changes any more, the allocators' spare memory goes too.
  defp trim(state) do
    held = held()

    if held == state.last and state.highest - held >= @negligible do
      Native.await(&NIF.reclaim/1)
      %{state | highest: held}
    else
      %{state | last: held}
    end
  end

  defp held, do: Native.unwrap!(NIF.memory_held())
  defp now, do: System.monotonic_time(:millisecond)
end
