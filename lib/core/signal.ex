defmodule EXLA.Signal do
  @moduledoc """
  Signal pads: arrays of 32-bit slots in shared memory, through which nodes on one host tell each
  other that data is ready.

      iex> pad = EXLA.Signal.new({2})
      iex> peer = pad |> EXLA.Signal.to_pointer() |> EXLA.Signal.from_pointer()
      iex> EXLA.Signal.signal(pad, [1])
      0
      iex> EXLA.Signal.wait(peer, [1], update: 0)
      :ok
      iex> EXLA.Signal.wait(peer, [1], timeout: 5)
      {:error, :timeout}

  Whatever a process wrote before `signal/3` is visible to one whose `wait/3` saw that signal. A
  wait spins for 50 µs and then parks the process. See [Signals](signals.md).

  ## In `defn`

  Pass the pad as an argument or capture it, and give both functions `after: tensor`. They then
  return that tensor, which you must use, or Nx drops the call. The index and values may be
  tensors. A wait's `:timeout`, 60 seconds by default, raises. A GPU
  [queues them](gpus.md#slots-signals-and-groups), so there it raises when the result is read.
  """

  alias EXLA.Signal.Traced
  alias EXLA.{Arguments, Client, DeviceBuffer, Native, NIF, Pointer, Typespec, Waiting}

  @derive {Inspect, only: [:shape, :stacked?]}
  @enforce_keys [:shape, :stacked?, :pads, :handle]
  defstruct @enforce_keys

  @typedoc "A pad, or a stack of pads. Only `shape` is public."
  @type t :: %__MODULE__{shape: tuple, stacked?: boolean, pads: [reference], handle: term}

  # The VM aborts if it has no room for a list. An item takes two words, in several copies while the
  # lists are built and collected.
  @max_items 2 ** 24
  @bytes_per_item 128

  @doc "Makes a pad whose slots are all zero."
  @spec new(tuple) :: t
  def new(shape) do
    unless is_tuple(shape) and Enum.all?(Tuple.to_list(shape), &(is_integer(&1) and &1 > 0)) do
      raise ArgumentError, "expected a shape, a tuple of positive sizes, got: #{inspect(shape)}"
    end

    from_native(Native.call!(&NIF.pad_new(&1, shape)))
  end

  @doc "Returns a pointer for other processes of this user. It takes `:lease`, as `EXLA.Pointer.export/2` does."
  @spec to_pointer(t, keyword) :: Pointer.t()
  def to_pointer(pad, options \\ [])

  def to_pointer(%__MODULE__{stacked?: false, pads: [ref], shape: shape}, options) do
    lease = options |> Arguments.options!([:lease]) |> Arguments.lease!()
    Pointer.new(Native.call!(&NIF.pad_export(&1, ref, lease)), 4 * Tuple.product(shape))
  end

  def to_pointer(other, _options),
    do: Arguments.expected!("a single signal pad", other)

  @doc "Opens a pad. It stays valid whatever becomes of the node that made it."
  @spec from_pointer(Pointer.t()) :: t
  def from_pointer(pointer),
    do: from_native(Native.unwrap!(NIF.pad_open(Pointer.ipc_handle!(pointer))))

  @doc """
  Stacks pads of one shape, or pointers to them. An index then applies to each pad, in order.

      iex> table = EXLA.Signal.stack([EXLA.Signal.new({2}), EXLA.Signal.new({2})])
      iex> EXLA.Signal.signal(table, [0], value: 7)
      [0, 0]
      iex> EXLA.Signal.read(table)
      [[7, 0], [7, 0]]
  """
  @spec stack([t | Pointer.t()]) :: t
  def stack([_ | _] = pads) do
    pads = Enum.map(pads, &if(is_struct(&1, __MODULE__), do: &1, else: from_pointer(&1)))

    case pads |> Enum.map(& &1.shape) |> Enum.uniq() do
      [shape] ->
        build(Enum.flat_map(pads, &pads!/1), shape, true)

      shapes ->
        raise ArgumentError, "cannot stack signal pads of different shapes: #{inspect(shapes)}"
    end
  end

  def stack(other), do: Arguments.expected!("a non-empty list of pads or pointers", other)

  @doc """
  The slots' values as nested lists. A stack gives one such list for each pad.

  It raises `EXLA.Error` with the reason `:limit` if the lists would have over 2²⁴ items in all.
  """
  @spec read(t) :: list | non_neg_integer
  def read(pad) do
    copies = length(pads!(pad))
    items = copies * Enum.sum(Enum.scan(Tuple.to_list(pad.shape), &*/2))

    if items > @max_items do
      raise EXLA.Error,
        reason: :limit,
        message:
          "reading the signal pad would make lists of #{items} items, and the limit is " <>
            "#{@max_items}. `signal(pad, index, op: :add, value: 0)` gives one slot"
    end

    each_pad(pad, fn ref ->
      words = Native.call!(&NIF.pad_read(&1, ref, items * @bytes_per_item))
      values = for <<value::32-native <- words>>, do: value
      pad.shape |> Tuple.to_list() |> List.foldr(values, &Enum.chunk_every(&2, &1)) |> hd()
    end)
  end

  @doc """
  Changes the slot at `index`, and returns its old value. A stack gives a list of them.

  ## Options

    * `:value` - from 0 to 2³² - 1, by default 1
    * `:op` - `:set` (the default) stores the value, and `:add` adds it
    * `:wait_for` - waits until the slot holds this, and changes it in the same atomic step
    * `:timeout` - with `:wait_for`, gives `{:error, :timeout}` after this many milliseconds. In a
      stack, the pads before the one that timed out have been changed
  """
  @spec signal(t, list, keyword) :: term
  def signal(pad, index, options \\ []) do
    options = Arguments.options!(options, [:after, :wait_for, :timeout, value: 1, op: :set])
    op = Arguments.one_of!(options, :op, [:set, :add])
    condition = if options[:wait_for], do: {:equal, options[:wait_for]}, else: :always
    perform(pad, index, condition, {op, options[:value]}, options, & &1)
  end

  @doc """
  Returns `:ok` once the slot at `index` holds a value, in every pad of a stack.

  ## Options

    * `:value` - by default 1
    * `:compare` - `:equal` (the default), or `:at_least` for counters, which may wrap around
    * `:update` - a value to store in the same atomic step
    * `:timeout` - gives `{:error, :timeout}` after this many milliseconds. Defaults to `:infinity`
  """
  @spec wait(t, list, keyword) :: term
  def wait(pad, index, options \\ []) do
    options = Arguments.options!(options, [:after, :update, :timeout, value: 1, compare: :equal])
    condition = {Arguments.one_of!(options, :compare, [:equal, :at_least]), options[:value]}
    change = if options[:update], do: {:set, options[:update]}, else: :none
    perform(pad, index, condition, change, options, fn _old -> :ok end)
  end

  # These are the names that `defn` calls in another module.
  for name <- [:signal, :wait] do
    @doc false
    @spec unquote(:"__defn:#{name}__")(t, list, keyword) :: term
    def unquote(:"__defn:#{name}__")(pad, index, options \\ []) do
      (Keyword.keyword?(options) && options[:after]) ||
        raise ArgumentError,
              "in defn, EXLA.Signal.#{unquote(name)}/3 needs `after: tensor`, and returns that tensor"

      unquote(name)(pad, index, options)
    end
  end

  defp perform(pad, index, condition, change, options, finish) do
    if tensor = options[:after] do
      Traced.emit(
        tensor,
        pad,
        index,
        condition,
        change,
        Waiting.timeout!(options[:timeout] || 60_000)
      )
    else
      deadline = Waiting.deadline(options[:timeout] || :infinity)
      finish.(each_pad(pad, &attempt(&1, index, condition, change, deadline)))
    end
  catch
    {__MODULE__, :timeout} -> {:error, :timeout}
  end

  defp attempt(ref, index, condition, change, deadline) do
    with nil <- Native.unwrap!(NIF.pad_attempt(nil, ref, index, condition, change)) do
      case Waiting.park(deadline, &NIF.pad_watch(&1, ref, index, condition)) do
        :ready -> attempt(ref, index, condition, change, deadline)
        :timeout -> throw({__MODULE__, :timeout})
      end
    end
  end

  defp each_pad(pad, fun) do
    results = Enum.map(pads!(pad), fun)
    if pad.stacked?, do: results, else: hd(results)
  end

  defp pads!(%__MODULE__{pads: [_ | _] = pads}), do: pads

  defp pads!(%__MODULE__{}) do
    raise ArgumentError,
          "a signal pad that has been through defn works only there, with `after: tensor`"
  end

  defp pads!(other), do: Arguments.expected!("a signal pad", other)

  @doc false
  @spec from_native({reference, {Typespec.type(), tuple}}) :: t
  def from_native({ref, {_type, shape}}), do: build([ref], shape, false)

  defp build(pads, shape, stacked?) do
    native = Native.unwrap!(NIF.pad_handle(pads, Client.place(:host, 0)))

    %__MODULE__{
      shape: shape,
      stacked?: stacked?,
      pads: pads,
      handle: DeviceBuffer.new(native, Typespec.tensor({:u, 64}, {}))
    }
  end
end
