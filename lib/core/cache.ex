defmodule EXLA.Cache do
  @moduledoc false
  # Compiled programs in memory. A hit is one ETS lookup. On a miss, one process builds the entry
  # while the others that want it wait. The least recently used entry makes room.

  use GenServer

  require Logger

  @default_size 1024
  @warn_after 32

  @spec start_link(term) :: GenServer.on_start()
  def start_link(_), do: GenServer.start_link(__MODULE__, nil, name: __MODULE__)

  @spec get(term) :: {:ok, term} | :error
  def get(key) do
    case :ets.lookup_element(__MODULE__, key, 2, nil) do
      {value, last_use} ->
        :atomics.put(last_use, 1, :erlang.unique_integer([:monotonic]))
        {:ok, value}

      nil ->
        :error
    end
  rescue
    # The table is gone while this process restarts.
    ArgumentError -> :error
  end

  @doc "Gets `key`, or stores and returns what `build` makes."
  @spec fetch(term, (-> value)) :: value when value: term
  def fetch(key, build) do
    case get(key) do
      {:ok, value} -> value
      :error -> exclusively(key, fn -> build_unless_present(key, build) end)
    end
  end

  defp build_unless_present(key, build) do
    case get(key) do
      {:ok, value} -> value
      :error -> put(key, build.())
    end
  end

  @spec put(term, value) :: value when value: term
  def put(key, value) do
    request({:put, key, value, size()})
    value
  end

  @doc "Runs `fun` once no other process is running one for `key`."
  @spec exclusively(term, (-> value)) :: value when value: term
  def exclusively(key, fun) do
    lock = request({:lock, key})

    try do
      fun.()
    after
      GenServer.cast(__MODULE__, {:unlock, lock})
    end
  end

  @doc "Counts a compilation of the function identified by `code`, and warns once if it is one of many."
  @spec count_compilation(term, String.t()) :: :ok
  def count_compilation(code, name) do
    if request({:count, code}) == @warn_after do
      Logger.warning(
        "EXLA has compiled #{name} #{@warn_after} times. Each new shape, type, option or value " <>
          "captured in a closure needs a compilation. Pad inputs to a few fixed shapes, and pass " <>
          "changing numbers as arguments"
      )
    end

    :ok
  end

  defp size do
    case Application.get_env(:exla, :cache_size, @default_size) do
      size when is_integer(size) and size > 0 ->
        size

      other ->
        raise ArgumentError,
              "config :exla, :cache_size must be a positive integer, got: #{inspect(other)}"
    end
  end

  # Without the server, nothing is cached, but everything still works.
  defp request(message) do
    GenServer.call(__MODULE__, message, :infinity)
  catch
    :exit, _ -> nil
  end

  @impl true
  def init(nil) do
    :ets.new(__MODULE__, [:named_table, :public, read_concurrency: true])
    {:ok, %{uses: %{}, holders: %{}, queues: %{}, counts: %{}}}
  end

  @impl true
  def handle_call({:put, key, value, size}, _from, state) do
    last_use = :atomics.new(1, [])
    :atomics.put(last_use, 1, :erlang.unique_integer([:monotonic]))
    :ets.insert(__MODULE__, {key, {value, last_use}})
    # Hibernating collects the copy of the value, which would keep an evicted program alive.
    {:reply, :ok, %{state | uses: evict(Map.put(state.uses, key, last_use), size)}, :hibernate}
  end

  def handle_call({:lock, key}, from, state) do
    case state.queues do
      %{^key => queue} -> {:noreply, put_in(state.queues[key], :queue.in(from, queue))}
      %{} -> {:noreply, grant(state, key, from, :queue.new())}
    end
  end

  def handle_call({:count, code}, _from, state) do
    counts = Map.update(state.counts, code, 1, &(&1 + 1))

    {:reply, counts[code],
     %{state | counts: if(map_size(counts) > 65_536, do: %{}, else: counts)}}
  end

  @impl true
  def handle_cast({:unlock, nil}, state), do: {:noreply, state}

  def handle_cast({:unlock, lock}, state) do
    Process.demonitor(lock, [:flush])
    {:noreply, unlock(state, lock)}
  end

  @impl true
  def handle_info({:DOWN, lock, :process, _pid, _reason}, state),
    do: {:noreply, unlock(state, lock)}

  def handle_info(_other, state), do: {:noreply, state}

  defp evict(uses, size) when map_size(uses) <= size, do: uses

  defp evict(uses, size) do
    {key, _} = Enum.min_by(uses, fn {_key, last_use} -> :atomics.get(last_use, 1) end)
    :ets.delete(__MODULE__, key)
    evict(Map.delete(uses, key), size)
  end

  defp grant(state, key, {pid, _} = from, queue) do
    lock = Process.monitor(pid)
    GenServer.reply(from, lock)

    %{
      state
      | holders: Map.put(state.holders, lock, key),
        queues: Map.put(state.queues, key, queue)
    }
  end

  defp unlock(%{holders: holders} = state, lock) when is_map_key(holders, lock) do
    {key, state} = pop_in(state.holders[lock])

    case :queue.out(state.queues[key]) do
      {{:value, next}, queue} -> grant(state, key, next, queue)
      {:empty, _} -> %{state | queues: Map.delete(state.queues, key)}
    end
  end

  defp unlock(state, _lock), do: state
end
