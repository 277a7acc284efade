defmodule EXLA.Group do
  @moduledoc """
  Collectives for the processes of one host, in any of its nodes, through shared memory.

      iex> train = fn rank ->
      ...>   group = EXLA.Group.join("doc/workers", rank: rank, size: 2)
      ...>   gradients = %{bias: Nx.tensor([1.0, 2.0 * rank])}
      ...>   Nx.to_list(EXLA.Group.all_reduce(group, gradients, op: :mean).bias)
      ...> end
      iex> Task.await_many(for rank <- 0..1, do: Task.async(fn -> train.(rank) end))
      [[1.0, 1.0], [1.0, 1.0]]

  Every rank must make the same calls in the same order, on containers of the same form, types and
  shapes. Otherwise they all raise an `ArgumentError` that says how they differ, and can go on.

  A call raises `EXLA.Error` with the reason `:peer_down` if a member has left or died, and
  `:timeout` if one is late. The group stays usable: the next call waits for a replacement to join.
  [Groups](groups.md) shows how to recover.

  ## In `defn`

  Pass the group as an argument, or capture it. Nx drops a call whose result is not used, and
  cannot differentiate through one.
  """

  alias EXLA.Group.Call
  alias EXLA.{Arguments, Native, NIF, Waiting}

  @derive {Nx.Container, containers: [], keep: [:name, :rank, :size, :timeout]}
  @enforce_keys [:name, :rank, :size, :timeout]
  defstruct @enforce_keys

  @typedoc "One rank's view of a group. Its fields are public."
  @type t :: %__MODULE__{
          name: String.t(),
          rank: non_neg_integer,
          size: pos_integer,
          timeout: timeout
        }

  # A supervisor may start a replacement a moment before its predecessor's death has been noticed.
  @wait_for_rank 5_000

  @doc """
  Takes a rank in the group of this name, which needs no setting up. It does not wait for the others.

  The rank is given up by `leave/1`, or when the calling process exits. Until then any process of
  this node may make its calls, one at a time.

  ## Options

    * `:rank` - counted from 0 (required)
    * `:size` - the number of ranks, up to 256 (required)
    * `:timeout` - for how many milliseconds a call waits for the others, or `:infinity`. The
      default is ten minutes, and each call takes this option too
  """
  @spec join(String.t() | atom, keyword) :: t
  def join(name, options) do
    options = Arguments.options!(options, [:rank, :size, timeout: 600_000])
    {rank, size, timeout} = {options[:rank], options[:size], Waiting.timeout!(options[:timeout])}
    size in 1..256 || Arguments.expected!("a :size from 1 to 256", size)
    rank in 0..(size - 1) || Arguments.expected!("a :rank from 0 to #{size - 1}", rank)
    group = %__MODULE__{name: Arguments.name!(name), rank: rank, size: size, timeout: timeout}
    take_rank(group, Waiting.deadline(min(timeout, @wait_for_rank)))
  end

  defp take_rank(group, deadline) do
    answer = Native.unwrap!(NIF.group_join(nil, rank_key(group), group.size))

    cond do
      answer == :ok ->
        group

      Waiting.pause(deadline, 2) ->
        take_rank(group, deadline)

      answer == :taken ->
        raise ArgumentError, "rank #{group.rank} of the group #{inspect(group.name)} is taken"

      answer == :changing ->
        raise EXLA.Error,
          reason: :timeout,
          message:
            "a process that was removing an earlier group #{inspect(group.name)} seems to be paused"
    end
  end

  @doc "Gives up the rank, which the others see as a death."
  @spec leave(t) :: :ok
  def leave(group), do: Native.unwrap!(NIF.group_leave(rank_key(group)))

  @doc """
  Combines the ranks' containers, element by element. Every rank gets the same bits.

  `:op` is `:sum` (the default), `:mean`, `:min` or `:max`. Values are combined in the order of the
  ranks, and keep their types, except that the mean of integers is a float. Floats of under 32 bits
  are added in `f32`, and rounded once.
  """
  @spec all_reduce(t, Nx.Container.t(), keyword) :: Nx.Container.t()
  def all_reduce(group, container, options \\ []) do
    options = Arguments.options!(options, [:timeout, op: :sum])
    op = Arguments.one_of!(options, :op, [:sum, :mean, :min, :max])
    collective(group, {:all_reduce, op}, container, options)
  end

  @doc """
  Gives every rank the container of the rank `:root`, by default 0. The others pass one like it.
  """
  @spec broadcast(t, Nx.Container.t(), keyword) :: Nx.Container.t()
  def broadcast(group, container, options \\ []) do
    options = Arguments.options!(options, [:timeout, root: 0])
    {root, last} = {options[:root], group!(group).size - 1}
    root in 0..last || Arguments.expected!("a :root from 0 to #{last}", root)
    collective(group, {:broadcast, root}, container, options)
  end

  @doc "Stacks each tensor of the ranks' containers along a new first axis, in the order of the ranks."
  @spec all_gather(t, Nx.Container.t(), keyword) :: Nx.Container.t()
  def all_gather(group, container, options \\ []),
    do: collective(group, :all_gather, container, Arguments.options!(options, [:timeout]))

  @doc """
  Returns `:ok` once every rank has called it.

  In `defn` it needs `after: tensor`, and returns that tensor, which you must use.
  """
  @spec barrier(t, keyword) :: :ok | Nx.Container.t()
  def barrier(group, options \\ []) do
    options = Arguments.options!(options, [:timeout, :after])
    result = collective(group, :barrier, options[:after] || {}, options)
    if options[:after], do: result, else: :ok
  end

  # These are the names that `defn` calls in another module.
  for name <- [:all_reduce, :broadcast, :all_gather] do
    @doc false
    @spec unquote(:"__defn:#{name}__")(t, Nx.Container.t(), keyword) :: Nx.Container.t()
    def unquote(:"__defn:#{name}__")(group, container, options \\ []),
      do: unquote(name)(group, container, options)
  end

  @doc false
  @spec unquote(:"__defn:barrier__")(t, keyword) :: :ok | Nx.Container.t()
  def unquote(:"__defn:barrier__")(group, options \\ []) do
    Arguments.options!(options, [:timeout, :after])[:after] ||
      raise ArgumentError,
            "in defn, EXLA.Group.barrier/2 needs `after: tensor`, and returns that tensor"

    barrier(group, options)
  end

  defp collective(group, operation, container, options) do
    %{name: name, rank: rank, size: size} = group!(group)
    timeout = Waiting.timeout!(options[:timeout] || group.timeout)
    call = %Call{name: name, rank: rank, size: size, operation: operation, timeout: timeout}
    Call.run(call, container)
  end

  defp rank_key(group), do: {group!(group).name, group.rank}

  defp group!(%__MODULE__{size: size} = group) when is_integer(size) and size > 0, do: group
  defp group!(other), do: Arguments.expected!("a group from EXLA.Group.join/2", other)
end
