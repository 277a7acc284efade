defmodule EXLA.QueuedRuns do
  @moduledoc false
  # Looks after calls that have returned while their signals are still queued on a GPU. A process
  # that ends normally may have passed its results on, so only one that fails has its waits stopped.

  use GenServer

  require Logger

  alias EXLA.{Native, NIF}

  @spec start_link(term) :: GenServer.on_start()
  def start_link(_), do: GenServer.start_link(__MODULE__, nil, name: __MODULE__)

  @doc "Takes over a run of the calling process."
  @spec adopt(reference) :: :ok
  def adopt(handle) do
    server = Process.whereis(__MODULE__)
    if server, do: Native.unwrap!(NIF.run_detach(handle, owner(server))), else: :ok
  end

  defp owner(server) do
    case Process.get(__MODULE__) do
      {^server, owner} -> owner
      _ -> tap(GenServer.call(server, :watch, :infinity), &Process.put(__MODULE__, {server, &1}))
    end
  end

  @impl true
  def init(nil) do
    Native.unwrap!(NIF.run_watch_failures(:unread))
    {:ok, nil}
  end

  @impl true
  def handle_call(:watch, {pid, _}, nil) do
    owner = System.unique_integer([:positive])
    :erlang.monitor(:process, pid, tag: {:down, owner})
    {:reply, owner, nil}
  end

  @impl true
  def handle_info({{:down, owner}, _ref, :process, _pid, reason}, nil) do
    if reason != :normal, do: Native.unwrap!(NIF.run_abandon_all(owner))
    {:noreply, nil}
  end

  def handle_info({:unread, message}, nil) do
    Logger.error("a compiled call failed on the GPU, and nothing read its results: #{message}")
    {:noreply, nil}
  end
end
