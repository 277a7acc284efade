defmodule EXLA.Defn.Build do
  @moduledoc false
  # From a trace to a program. The caller lowers the trace, since an expression cannot be copied to
  # another process. The compilation has a process of its own, which outlives a caller that gives up.

  require Logger

  alias EXLA.Defn.{Closures, Compiled, History, Key, Lower, Options, Trace}
  alias EXLA.{Cache, Encoding, Executable, Telemetry, Terms, Waiting}

  @typedoc "The lock on the program's place in the cache, and a function that puts it there."
  @type storage :: {Cache.lock(), (Compiled.t(), non_neg_integer -> term)} | nil

  @spec run(function, {integer, Trace.t()}, Options.t(), storage, Waiting.deadline()) ::
          Compiled.t()
  def run(key, {eval_time, trace}, options, storage, deadline) do
    {lower_time, lowered} = :timer.tc(fn -> Lower.lower(trace, options) end)
    {code, name} = {Key.code(key), History.name(key)}

    job = %{
      source: lowered.source,
      draft: Compiled.draft(name, lowered, trace, options),
      options: [
        client: options.client.name,
        device_id: options.device_id,
        engine: options.engine,
        cache: options.cache,
        encodings: encodings(options.arguments, trace, lowered.used)
      ],
      times: %{eval_time: eval_time, lower_time: lower_time},
      about: %{key: sendable(key), name: name, change: History.record(code, key, trace, options)},
      counted_as: options.cache && not options.expect_many_shapes && code,
      debug?: options.debug
    }

    built =
      if storage == nil and deadline == :infinity,
        do: compile(job),
        else: detach(job, storage, deadline)

    report(job, built)
    built.compiled
  end

  # Quantized and mapped weights need a program of their own, which spares building the dense one.
  defp encodings(nil, _trace, _used), do: []

  defp encodings(arguments, trace, used) do
    all = List.to_tuple(arguments ++ Enum.map(trace.captures, &fn -> &1 end))
    for position <- used, do: Encoding.expected(elem(all, position))
  end

  # A copy of an expression has a node for each path through it, and handlers do send metadata on.
  defp sendable(key) do
    if Closures.key(key) == nil and Terms.expression?(key), do: named(key), else: key
  end

  defp named(fun) do
    info = Map.new(:erlang.fun_info(fun))
    Function.capture(info.module, info.name, info.arity)
  end

  defp compile(job) do
    {time, executable} = :timer.tc(fn -> Executable.from_source(job.source, job.options) end)
    %{compiled: Compiled.complete(job.draft, executable), time: time}
  end

  defp detach(job, storage, deadline) do
    {lock, store} = storage || {nil, nil}
    {caller, address} = {self(), Process.alias([:reply])}
    # A copy of a model's closure has each of its layers many times.
    job = update_in(job.about.key, &if(is_tuple(Closures.key(&1)), do: named(&1), else: &1))
    {pid, monitor} = spawn_monitor(fn -> compile_for(caller, address, job, store) end)
    lock && Cache.hand_over(lock, pid)

    outcome =
      receive do
        {^address, outcome} -> outcome
        {:DOWN, ^monitor, :process, _pid, reason} -> {:failed, :exit, reason, []}
      after
        Waiting.left(deadline) ->
          Process.unalias(address)
          receive do: ({^address, outcome} -> outcome), after: (0 -> :timeout)
      end

    Process.unalias(address)
    Process.demonitor(monitor, [:flush])
    send(pid, {address, if(outcome == :timeout, do: :missed, else: :received)})

    case outcome do
      {:ok, built} -> built
      {:failed, kind, reason, stacktrace} -> :erlang.raise(kind, reason, stacktrace)
      :timeout -> Cache.timed_out!()
    end
  end

  # The event is the caller's to emit, unless it has stopped waiting.
  defp compile_for(caller, address, job, store) do
    built = compile(job)
    store && store.(built.compiled, Executable.size(built.compiled.executable))
    monitor = Process.monitor(caller)
    send(address, {address, {:ok, built}})

    receive do
      {^address, :received} -> :ok
      {^address, :missed} -> report(job, built)
      {:DOWN, ^monitor, :process, _pid, _reason} -> report(job, built)
    end
  catch
    kind, reason -> send(address, {address, {:failed, kind, reason, __STACKTRACE__}})
  end

  defp report(%{times: times, about: about} = job, %{compiled: compiled, time: build_time}) do
    compile_time = times.lower_time + build_time

    measurements =
      Map.merge(times, %{compile_time: compile_time, total_time: times.eval_time + compile_time})

    %{origin: origin} = executable = compiled.executable
    report = Executable.report(executable)

    Telemetry.emit(
      [:compilation],
      measurements,
      report |> Map.merge(about) |> Map.put(:origin, origin)
    )

    if code = job.counted_as, do: History.count(code, about.name, about.change)

    if job.debug? do
      Logger.debug(
        "EXLA cache miss for #{inspect(about.key)}: traced in #{times.eval_time} µs, lowered in #{times.lower_time} µs, " <>
          "#{origin} in #{build_time} µs. Its engine is #{inspect(report.engine)}: #{report.reason}" <>
          rewrites(report)
      )
    end
  end

  defp rewrites(%{rules: rules, declined: declined}) do
    Enum.map_join(rules, fn {name, count} -> "\n  #{name}: applied #{count}" end) <>
      Enum.map_join(declined, fn {{name, why}, count} ->
        "\n  #{name}: declined #{count}, since #{why}"
      end)
  end
end
