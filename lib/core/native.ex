defmodule EXLA.Native do
  @moduledoc false
  # The calling convention of EXLA.NIF. A NIF that may take long has a first argument `reply`. Given
  # `nil`, it answers at once or says `:slow`. Given a reference, it may say `:pending` and send the
  # answer later, while this process waits and its scheduler is free.

  alias EXLA.NIF

  @recycled_from 256 * 1024

  @type outcome :: {:ok, term} | {:error, atom, String.t()}
  @type call :: (reference | nil -> outcome | :slow | :pending)

  @doc "Makes a call, waiting if need be, and returns its value or raises."
  @spec call!(call) :: term
  def call!(call), do: call.(nil) |> settle(call) |> unwrap!()

  @doc "Takes the first answer to `call` to its outcome."
  @spec settle(outcome | :slow, call) :: outcome
  def settle(first, call) do
    with {:error, reason, _} when reason in [:out_of_memory, :shared_memory_full] <-
           resolve(first, call) do
      collect_garbage()
      await(call)
    end
  end

  defp resolve(:slow, call), do: await(call)
  defp resolve(outcome, _call), do: outcome

  @doc "Makes a call that is allowed to answer later."
  @spec await(call) :: outcome
  def await(call) do
    tag = make_ref()

    with :pending <- call.(tag) do
      receive do
        {^tag, outcome} ->
          relieve_pressure()
          outcome
      end
    end
  end

  @doc """
  Collects the caller's garbage if the node's tensors have grown by much. The BEAM would not, since
  it knows little of their sizes. `EXLA.Collector` then looks at the other processes.
  """
  @spec relieve_pressure() :: :ok
  def relieve_pressure do
    with {:ok, true} <- NIF.memory_collection_due(),
         collector when is_pid(collector) <- Process.whereis(collector()) do
      {:total_heap_size, words} = Process.info(self(), :total_heap_size)
      if worth_collecting?(words, unwrap!(NIF.memory_held())), do: :erlang.garbage_collect()
      send(collector, :pressure)
    end

    :ok
  end

  @doc """
  Frees the caller's newest garbage after a result of so many bytes, if that costs little beside
  computing it. The next result then reuses memory that is still in the processor's cache.
  """
  @spec recycle(non_neg_integer) :: :ok
  def recycle(bytes) when bytes < @recycled_from, do: :ok

  def recycle(bytes) do
    {:total_heap_size, words} = Process.info(self(), :total_heap_size)
    collects? = 64 * words <= bytes and Process.whereis(collector()) != nil
    if collects?, do: :erlang.garbage_collect(self(), type: :minor)
    # Destructors run only once this process has yielded.
    :erlang.yield()
    :ok
  end

  @doc "The name of the process that is sent `:pressure`, if there is one."
  @spec collector() :: atom
  def collector, do: :exla_collector

  @doc "Whether a heap of so many words is small beside the bytes that collecting it might free."
  @spec worth_collecting?(non_neg_integer, non_neg_integer) :: boolean
  def worth_collecting?(words, held), do: 4 * words * :erlang.system_info(:wordsize) <= held

  @spec unwrap!(outcome) :: term
  def unwrap!({:ok, value}), do: value

  def unwrap!({:error, reason, message}), do: raise(exception(reason, message))

  @spec exception(atom, String.t()) :: Exception.t()
  def exception(:argument, message), do: ArgumentError.exception(message)
  def exception(reason, message), do: %EXLA.Error{reason: reason, message: message}

  @doc "Frees every tensor that no process refers to."
  @spec collect_garbage() :: :ok
  def collect_garbage do
    Enum.each(Process.list(), &:erlang.garbage_collect/1)
    # Destructors run a moment after the collection, as work of the schedulers' own.
    Process.sleep(5)
    # With no room for a thread this fails, and the caller's own error says more.
    await(&NIF.reclaim/1)
    :ok
  end
end
