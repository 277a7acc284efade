defmodule EXLA.Barrier do
  @moduledoc """
  A reusable barrier for processes on one host, in any of its nodes.

      iex> pointer = EXLA.Barrier.to_pointer(EXLA.Barrier.new(2))
      iex> meet = fn rank -> pointer |> EXLA.Barrier.join(rank) |> EXLA.Barrier.wait() end
      iex> other = Task.async(fn -> meet.(1) end)
      iex> {meet.(0), Task.await(other)}
      {:ok, :ok}

  Whatever a member wrote before `wait/2` is visible to every member after it.
  """

  alias EXLA.{Arguments, Native, NIF, Pointer, Waiting}

  @enforce_keys [:ref, :parties]
  defstruct @enforce_keys

  @type t :: %__MODULE__{ref: reference, parties: pos_integer}

  @typedoc "One party's place in a barrier."
  @type member :: %{ref: reference, rank: non_neg_integer, parties: pos_integer}

  @doc "Makes a barrier for up to 4,096 parties."
  @spec new(pos_integer) :: t
  def new(parties), do: from_native(Native.call!(&NIF.barrier_new(&1, parties)))

  @doc false
  @spec from_native({reference, pos_integer}) :: t
  def from_native({ref, parties}), do: %__MODULE__{ref: ref, parties: parties}

  @doc "Returns a pointer to join by. It takes `:lease`, as `EXLA.Pointer.export/2` does."
  @spec to_pointer(t, keyword) :: Pointer.t()
  def to_pointer(barrier, options \\ [])

  def to_pointer(%__MODULE__{ref: ref, parties: parties}, options) do
    lease = options |> Arguments.options!([:lease]) |> Arguments.lease!()
    Pointer.new(Native.call!(&NIF.barrier_export(&1, ref, lease)), 64 * parties)
  end

  def to_pointer(other, _options), do: Arguments.expected!("a barrier", other)

  @doc """
  Joins a barrier, or a pointer to one, as `rank`, counted from 0. A rank can be taken only once.

  The member leaves when the calling process exits, or when nothing refers to it any more.
  """
  @spec join(t | Pointer.t(), non_neg_integer) :: member
  def join(%__MODULE__{} = barrier, rank), do: join(to_pointer(barrier), rank)

  def join(pointer, rank) do
    {ref, parties} = Native.unwrap!(NIF.barrier_join(nil, Pointer.ipc_handle!(pointer), rank))
    %{ref: ref, rank: rank, parties: parties}
  end

  @doc """
  Returns `:ok` once every party has arrived.

  If a member has left or its node is dead, it gives `{:error, :peer_down}` within a second, and
  the barrier is of no further use. After `timeout:` milliseconds it gives `{:error, :timeout}`.
  The arrival then still counts, and the next call resumes the same round.
  """
  @spec wait(member, keyword) :: :ok | {:error, :timeout | :peer_down}
  def wait(member, options \\ [])
  def wait(%{ref: ref}, []), do: attempt(ref, :infinity)

  def wait(%{ref: ref}, options),
    do: attempt(ref, Waiting.deadline(Arguments.options!(options, timeout: :infinity)[:timeout]))

  def wait(other, _options), do: Arguments.expected!("a member from EXLA.Barrier.join/2", other)

  defp attempt(ref, deadline) do
    with :pending <- Native.unwrap!(NIF.barrier_attempt(nil, ref)),
         :ready <- Waiting.park(deadline, &NIF.barrier_watch(&1, ref)) do
      attempt(ref, deadline)
    else
      :ok -> :ok
      reason -> {:error, reason}
    end
  end
end
