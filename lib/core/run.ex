defmodule EXLA.Run do
  @moduledoc false
  # One run of a program, from the side of the process that waits for it and serves its callbacks.

  alias EXLA.{Client, Native, NIF, QueuedRuns, Telemetry, Waiting}

  defstruct [:client, :name, :callback, :profile, fill?: false, deadline: :infinity]

  @typedoc """
  `callback` takes a callback's number and buffers, and returns operands. With a tag as `profile`,
  the caller is sent `{tag, program, report, steps}`.
  """
  @type t :: %__MODULE__{
          client: atom,
          name: String.t() | nil,
          callback: (non_neg_integer, list -> list) | nil,
          profile: reference | nil,
          fill?: boolean,
          deadline: Waiting.deadline()
        }

  @typedoc "An id, and whether to prefer the device of the arguments."
  @type device :: {non_neg_integer, boolean}

  @doc "Runs a short program on the caller's scheduler, or says `:slow` for `queued/4` to run it."
  @spec short(reference, list, device, boolean) :: list | :slow
  def short(program, operands, device, fill?) do
    case NIF.program_run(program, operands, device, fill?) do
      {:ok, results} ->
        results

      :slow ->
        :slow

      {:error, :out_of_memory, _} = error ->
        Native.unwrap!(again(error, fn -> NIF.program_run(program, operands, device, fill?) end))

      error ->
        Native.unwrap!(error)
    end
  end

  @spec queued(t, reference, list, device) :: list
  def queued(%__MODULE__{fill?: fill?} = run, program, operands, device),
    do: complete(run, program, &NIF.program_start(&1, &2, program, operands, device, fill?))

  @spec sharded(t, reference, [list]) :: [list]
  def sharded(%__MODULE__{} = run, program, shards),
    do: complete(run, program, &NIF.program_start_sharded(&1, &2, program, shards))

  # If the first attempt has used up donated arguments, its error is the one to give.
  defp again(error, attempt) do
    Native.collect_garbage()
    with {:error, :argument, _} <- attempt.(), do: error
  end

  defp complete(run, program, start) do
    Native.unwrap!(
      case attempt(run, program, start) do
        {{:error, :out_of_memory, _} = error, %{effects?: false}} ->
          again(error, fn -> elem(attempt(run, program, start), 0) end)

        {outcome, _report} ->
          outcome
      end
    )
  end

  defp attempt(run, program, start) do
    tag = make_ref()
    host = run.callback && Client.place(:host, nil)

    circumstances =
      {Process.get(__MODULE__, false), run.profile != nil, run.deadline != :infinity, host}

    with false <- Waiting.left(run.deadline) == 0 and timed_out(),
         began = System.monotonic_time(),
         {:ok, handle} <- start.(tag, circumstances) do
      metadata = announce(run, handle, tag, began)
      outcome = await(run, handle, tag, nil)
      report = report(handle)
      if report.queued?, do: QueuedRuns.adopt(handle)
      conclude(outcome, report, metadata, began)
      Native.relieve_pressure()

      case outcome do
        {:failed, {kind, reason, stacktrace}} -> :erlang.raise(kind, reason, stacktrace)
        {:ok, _} when run.profile != nil -> send_profile(run.profile, program, report, handle)
        _ -> :ok
      end

      {outcome, report}
    else
      error -> {error, nil}
    end
  end

  defp await(run, handle, tag, failure) do
    receive do
      {^tag, {:callback, index, arguments}} ->
        failure = serve(run.callback, handle, index, arguments)

        if failure == nil and Waiting.left(run.deadline) == 0,
          do: stop(run, handle, tag),
          else: await(run, handle, tag, failure)

      {^tag, outcome} ->
        failure || outcome
    after
      Waiting.left(run.deadline) ->
        stopped = stop(run, handle, tag)
        failure || stopped
    end
  end

  # Once the call has raised, nothing may write to its slots any more. So that kind is waited for.
  defp stop(%{fill?: fill?}, handle, tag) do
    Native.unwrap!(NIF.run_abandon(handle, fill?))
    flush(tag, if(fill?, do: :infinity, else: 0))
    timed_out()
  end

  defp flush(tag, wait) do
    receive do
      {^tag, {:callback, _index, _arguments}} -> flush(tag, wait)
      {^tag, _outcome} -> :ok
    after
      wait -> :ok
    end
  end

  defp timed_out, do: {:error, :timeout, "the call did not end within its :timeout"}

  defp serve(callback, handle, index, arguments) do
    nested? = Process.put(__MODULE__, true)

    try do
      callback ||
        raise ArgumentError, "the program has callbacks, which only EXLA.jit/2 can serve"

      Native.unwrap!(NIF.run_answer(handle, callback.(index, arguments)))
      nil
    catch
      kind, reason ->
        NIF.run_answer(handle, nil)
        {:failed, {kind, reason, __STACKTRACE__}}
    after
      nested? || Process.delete(__MODULE__)
    end
  end

  defp report(handle) do
    {{engine, device_id, effects?, queued?}, {queue_time, run_time, peak_bytes}} =
      Native.unwrap!(NIF.run_report(handle))

    %{
      engine: engine,
      device_id: device_id,
      effects?: effects?,
      queued?: queued?,
      queue_time: System.convert_time_unit(queue_time, :nanosecond, :native),
      run_time: System.convert_time_unit(run_time, :nanosecond, :native),
      peak_bytes: peak_bytes
    }
  end

  defp send_profile(tag, program, report, handle),
    do: send(self(), {tag, program, report, Native.unwrap!(NIF.run_profile(handle))})

  defp announce(run, handle, tag, began) do
    %{engine: engine, device_id: device_id} = report(handle)

    metadata = %{
      name: run.name,
      client: run.client,
      device_id: device_id,
      engine: engine,
      telemetry_span_context: tag
    }

    measurements = %{monotonic_time: began, system_time: began + System.time_offset()}
    Telemetry.emit([:run, :start], measurements, metadata)
    metadata
  end

  defp conclude(outcome, report, metadata, began) do
    now = System.monotonic_time()

    measurements =
      report
      |> Map.take([:queue_time, :run_time, :peak_bytes])
      |> Map.merge(%{monotonic_time: now, duration: now - began})

    case failure(outcome) do
      nil ->
        Telemetry.emit([:run, :stop], measurements, metadata)

      {kind, reason, stacktrace} ->
        metadata = Map.merge(metadata, %{kind: kind, reason: reason, stacktrace: stacktrace})
        Telemetry.emit([:run, :exception], measurements, metadata)
    end
  end

  defp failure({:ok, _results}), do: nil
  defp failure({:failed, failure}), do: failure
  defp failure({:error, reason, message}), do: {:error, Native.exception(reason, message), []}
end
