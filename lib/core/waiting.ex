defmodule EXLA.Waiting do
  @moduledoc false
  # Parks a process until a native condition may hold. The process then tries again itself, so one
  # that is killed or times out has consumed nothing.

  alias EXLA.{Native, NIF}

  @type deadline :: integer | :infinity

  @spec deadline(term) :: deadline
  def deadline(timeout) do
    with time when is_integer(time) <- timeout!(timeout),
         do: System.monotonic_time(:millisecond) + time
  end

  @spec timeout!(term) :: timeout
  def timeout!(timeout)
      when timeout == :infinity or (is_integer(timeout) and timeout in 0..4_294_967_295),
      do: timeout

  def timeout!(other) do
    raise ArgumentError,
          ":timeout must be a number of milliseconds or :infinity, got: #{inspect(other)}"
  end

  @doc "`watch` takes a tag for the message that ends the wait."
  @spec park(deadline, (reference -> Native.outcome())) :: :ready | :timeout
  def park(deadline, watch) do
    tag = make_ref()

    left =
      if deadline == :infinity,
        do: :infinity,
        else: max(deadline - System.monotonic_time(:millisecond), 0)

    case left != 0 and Native.unwrap!(watch.(tag)) do
      false ->
        :timeout

      nil ->
        :ready

      watch ->
        outcome = await(tag, left)
        NIF.watch_cancel(watch)
        if outcome == :ready, do: :ready, else: await(tag, 0)
    end
  end

  defp await(tag, timeout) do
    receive do
      {^tag, :ready} -> :ready
    after
      timeout -> :timeout
    end
  end
end
