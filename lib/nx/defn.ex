defmodule EXLA.Defn do
  @moduledoc false
  # The compiler's driver: finds a program in the cache, or traces, lowers and compiles it.

  require Logger

  alias EXLA.Defn.{Build, Captures, CaptureSearch, Closures, Compiled, Heap, Key, Lower, Options}
  alias EXLA.Graph.Nodes
  alias EXLA.{Cache, CodeVersion, Executable, Waiting}

  @typep step :: (term, list, function, Options.t() -> term)

  defguardp is_ok(found) when is_tuple(found) and elem(found, 0) == :ok

  @spec compile(term, list, function, Options.t()) :: ([list] -> list)
  def compile(key, vars, fun, %Options{intercept: nil} = options) do
    {compiled, captures} = fetch(key, vars, fun, nil, options, :infinity)
    {call, timeout} = {Options.call(options), options.timeout}
    &Compiled.run(compiled, captures, call, Waiting.deadline(timeout), &1)
  end

  def compile(key, vars, fun, options),
    do: throw({__MODULE__, options.intercept.(key, vars, fun, options)})

  @doc "Compiles and runs, with one deadline for both."
  @spec jit(term, list, function, [list], Options.t()) :: list
  def jit(key, vars, fun, argument_lists, options) do
    deadline = Waiting.deadline(options.timeout)
    {compiled, captures} = fetch(key, vars, fun, List.first(argument_lists), options, deadline)
    Compiled.run(compiled, captures, Options.call(options), deadline, argument_lists)
  end

  @doc "Has Nx prepare a call as usual, and returns what `step` makes of it instead of compiling."
  @spec intercept(function, list, keyword, step) :: term
  def intercept(fun, arguments, options, step) do
    options = options |> Keyword.put(:compiler, EXLA) |> Options.own(:intercept, step)
    Nx.Defn.compile(fun, arguments, options)
  catch
    {__MODULE__, result} -> result
  end

  @spec cached?(term, list, function, Options.t()) :: boolean
  def cached?(key, vars, fun, options) do
    {general, captures} = Captures.abstract(cache_key(key, vars, options))

    case lookup(general, captures) do
      {:stale, compiled} -> same?(compiled, CaptureSearch.trace(vars, fun, captures), options)
      found -> found != :error
    end
  end

  @spec to_mlir_module(term, list, function, Options.t(), map) :: map
  def to_mlir_module(key, vars, fun, options, encodings) do
    {_general, captures} = Captures.abstract(cache_key(key, vars, options))
    lowered = vars |> CaptureSearch.trace(fun, captures) |> Lower.lower(options)

    {text, xla_options} =
      if options.target,
        do: Nodes.lowered(lowered.source, Enum.map(lowered.used, &encodings[&1])),
        else: {Nodes.text(lowered.source), options.xla_options}

    %{
      mlir_module: text,
      xla_options: xla_options,
      used_inputs: MapSet.new(lowered.used),
      output_container: lowered.output
    }
  end

  @doc """
  Traces `fun` now, and finds its program by the expression rather than by the function, which may
  therefore read anything that it likes.
  """
  @spec compile_expression(term, list, function, Options.t()) ::
          {:ok, ([list] -> list)} | :untraceable
  def compile_expression(key, vars, fun, options) do
    {_general, captures} = Captures.abstract(key)

    with {eval_time, {:ok, trace}} <- :timer.tc(CaptureSearch, :inline, [vars, fun, captures]) do
      {expression, _captures} = Captures.abstract({captures, trace.parameters, trace.result})
      cache_key = {:expression, expression, Options.key(options)}
      traced = fn -> {eval_time, trace} end
      compiled = fetch_or_build(cache_key, [], traced, {key, options}, :infinity)
      {:ok, &Compiled.run(compiled, captures, Options.call(options), :infinity, &1)}
    else
      {_time, :untraceable} -> :untraceable
    end
  end

  defp fetch(key, vars, fun, arguments, options, deadline) do
    plain = Closures.key(key)
    cache_key = put_elem(cache_key(key, vars, options), 0, plain || key)

    # A key with captured tensors is never stored as it is, so a hit spares the search for them.
    with {:ok, compiled} <- options.cache && plain && checked(Cache.get(cache_key)) do
      {log_hit(compiled, {key, options}), []}
    else
      _ ->
        {general, captures} = Captures.abstract(cache_key)
        trace = fn -> :timer.tc(fn -> CaptureSearch.trace(vars, fun, captures) end) end
        options = %{options | arguments: arguments}

        if options.cache do
          {fetch_or_build(general, captures, trace, {key, options}, deadline), captures}
        else
          {Heap.calmly(fn -> Build.run(key, trace.(), options, nil, deadline) end), captures}
        end
    end
  end

  defp fetch_or_build(general, captures, trace, {key, options} = context, deadline) do
    build_once = fn lock ->
      with found when not is_ok(found) <- lookup(general, captures) do
        version = CodeVersion.current()
        {_time, %{read: read} = expression} = traced = trace.()
        store = &store(general, read, {version, &1}, &2)

        # Most redefinitions have nothing to do with this function.
        with {:stale, compiled} <- found, true <- same?(compiled, expression, options) do
          store.(compiled, Executable.size(compiled.executable))
          {:ok, compiled}
        else
          _ -> {:built, Build.run(key, traced, options, {lock, store}, deadline)}
        end
      end
    end

    case with(
           found when not is_ok(found) <- lookup(general, captures),
           do: exclusively(general, deadline, build_once)
         ) do
      {:ok, compiled} -> log_hit(compiled, context)
      {:built, compiled} -> compiled
    end
  end

  defp exclusively(general, deadline, build) do
    Heap.calmly(fn -> Cache.exclusively(general, deadline, build) end)
  after
    # The modules that tracing loaded count from here on.
    CodeVersion.current()
  end

  defp same?(compiled, trace, options) do
    draft = Compiled.draft(compiled.name, Lower.lower(trace, options), trace, options)
    Compiled.same?(compiled, draft)
  end

  # A function that reads some of its captures has a program for each of their values.
  defp lookup(general, captures) do
    with {:ok, {:reads, positions}} <- Cache.get(general) do
      Cache.get({general, {positions, Captures.contents(captures, positions)}})
    end
    |> checked()
  end

  # A function may call any module, so after a redefinition it must be traced again.
  defp checked({:ok, {version, compiled}}),
    do: {if(version == CodeVersion.current(), do: :ok, else: :stale), compiled}

  defp checked(:error), do: :error

  defp store(general, nil, entry, bytes), do: Cache.put(general, entry, bytes)
  defp store(_general, :unsteady, entry, _bytes), do: entry

  defp store(general, {positions, _contents} = read, entry, bytes) do
    Cache.put({general, read}, entry, bytes)
    Cache.put(general, {:reads, positions}, 0)
  end

  defp cache_key(key, vars, options), do: {key, Key.signature(vars), Options.key(options)}

  defp log_hit(compiled, {key, options}) do
    if options.debug, do: Logger.debug("EXLA cache hit for #{inspect(key)}")
    compiled
  end
end
