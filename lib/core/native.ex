defmodule EXLA.Native do
  @moduledoc false
  # The calling convention of EXLA.NIF. A NIF that may take long has a first argument `reply`. Given
  # `nil`, it answers at once or says `:slow`. Given a reference, it may say `:pending` and send the
  # answer later, while this process waits and its scheduler is free.

  alias EXLA.NIF

  @type outcome :: {:ok, term} | {:error, atom, String.t()}
  @type call :: (reference | nil -> outcome | :slow | :pending)
  @type on_callback :: (reference, non_neg_integer, list ->
                          :ok | {:failed, {atom, term, Exception.stacktrace()}})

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

  @doc "Makes a call that is allowed to answer later, serving its callbacks meanwhile."
  @spec await(call, on_callback | nil) :: outcome
  def await(call, on_callback \\ nil) do
    tag = make_ref()

    case call.(tag) do
      :pending -> receive_answer(tag, on_callback, nil)
      outcome -> outcome
    end
  end

  defp receive_answer(tag, on_callback, failure) do
    receive do
      {^tag, {:callback, caller, index, arguments}} ->
        case on_callback.(caller, index, arguments) do
          :ok -> receive_answer(tag, on_callback, failure)
          {:failed, failure} -> receive_answer(tag, on_callback, failure)
        end

      {^tag, outcome} ->
        case failure do
          nil -> outcome
          {kind, reason, stacktrace} -> :erlang.raise(kind, reason, stacktrace)
        end
    end
  end

  @spec unwrap!(outcome) :: term
  def unwrap!({:ok, value}), do: value

  def unwrap!({:error, :argument, message}), do: raise(ArgumentError, message)
  def unwrap!({:error, reason, message}), do: raise(EXLA.Error, reason: reason, message: message)

  @doc "Frees every tensor that no process refers to."
  @spec collect_garbage() :: :ok
  def collect_garbage do
    Enum.each(Process.list(), &:erlang.garbage_collect/1)
    # Destructors run a moment after the collection, as work of the schedulers' own.
    Process.sleep(5)
    {:ok, :ok} = await(&NIF.reclaim/1)
    :ok
  end
end
