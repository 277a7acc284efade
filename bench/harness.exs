defmodule Bench do
  @moduledoc """
  Times contenders in turn, round after round, so that the machine's noise falls on all alike.

  A contender is a function that does the work `count` times and returns the seconds for one.
  """

  @rounds 11
  @round_seconds 0.04

  @type contender :: (pos_integer -> float)

  @doc "Whether the command line asks for a row with this name."
  @spec wanted?(String.t()) :: boolean
  def wanted?(name), do: System.argv() == [] or String.contains?(name, System.argv())

  @doc "A contender for a function that runs here. Each round has a fresh process, as a request would."
  @spec local((-> term)) :: contender
  def local(fun), do: &Task.await(Task.async(fn -> time(fun, &1) end), :infinity)

  @spec time((-> term), pos_integer) :: float
  def time(fun, count) do
    start = System.monotonic_time(:nanosecond)
    repeat(fun, count)
    (System.monotonic_time(:nanosecond) - start) / count / 1.0e9
  end

  defp repeat(_fun, 0), do: :ok

  defp repeat(fun, count) do
    fun.()
    repeat(fun, count - 1)
  end

  @doc "Sends a request to a Python peer, which starts on first use."
  @spec ask(String.t(), term) :: term
  def ask(peer, request) do
    port = Process.get({:peer, peer}) || tap(start(peer), &Process.put({:peer, peer}, &1))
    Port.command(port, [JSON.encode!(request), "\n"])

    receive do
      {^port, {:data, {:eol, line}}} -> JSON.decode!(line)
      {^port, {:exit_status, status}} -> raise "the #{peer} peer exited with status #{status}"
    end
  end

  defp start(peer) do
    arguments =
      if peer == "processes", do: ["bench/process_peers.py"], else: ["bench/peers.py", peer]

    # A pinned OpenBLAS kernel would slow NumPy down.
    env = [
      {~c"OPENBLAS_CORETYPE", false},
      {~c"OPENBLAS_L2_SIZE", false},
      {~c"JAX_PLATFORMS", to_charlist(System.get_env("BENCH_DEVICE", "cpu"))}
    ]

    Port.open({:spawn_executable, System.fetch_env!("BENCH_PYTHON")}, [
      :binary,
      :exit_status,
      line: 1_048_576,
      args: arguments,
      env: env
    ])
  end

  @doc "Normal values, the same in every run."
  @spec random(tuple, number) :: Nx.Tensor.t()
  def random(shape, scale \\ 1) do
    :rand.seed(:exsss, Process.put(:draws, Process.get(:draws, 0) + 1) || 0)
    sample = Nx.tensor(for _ <- 1..100_003, do: scale * :rand.normal())
    Nx.take(sample, Nx.remainder(Nx.iota(shape), 100_003))
  end

  @doc """
  Gives Python peers the inputs, checks that they get our result, and returns them as contenders.

  `checked` is the position of the result to compare, among several, for them and for us.
  """
  @spec peers(keyword, String.t(), [Nx.Tensor.t()], term, {integer, integer}) ::
          keyword(contender)
  def peers(peers, work, inputs, result, {theirs, ours} \\ {0, 0}) do
    directory = Path.join(System.tmp_dir!(), "exla_bench_#{System.pid()}")
    File.mkdir_p!(directory)

    files =
      Enum.with_index(inputs, fn x, index ->
        path = Path.join(directory, "#{index}")
        File.write!(path, Nx.to_binary(x))
        [path, Tuple.to_list(x.shape)]
      end)

    result = if is_tuple(result), do: elem(result, ours), else: result
    expected = result |> Nx.as_type(:f64) |> Nx.abs() |> Nx.sum() |> Nx.to_number()

    contenders =
      for {label, peer} <- peers do
        actual = ask(peer, ["prepare", work, files, theirs])

        abs(actual - expected) <= 2.0e-3 * expected ||
          raise "#{work}: #{label} got #{actual}, and we got #{expected}"

        {label, &ask(peer, ["time", &1])}
      end

    File.rm_rf!(directory)
    contenders
  end

  @doc "Returns each contender's times, in seconds."
  @spec measure(keyword(contender), keyword) :: keyword([float])
  def measure(contenders, options \\ []) do
    counts = for {_, fun} <- contenders, do: options[:count] || calibrate(fun)

    for _ <- 1..(options[:rounds] || @rounds) do
      # The pause lets the last contender's threads stop spinning.
      Enum.zip_with(contenders, counts, fn {_, fun}, count -> Process.sleep(40) && fun.(count) end)
    end
    |> Enum.zip_with(& &1)
    |> Enum.zip_with(contenders, &{elem(&2, 0), &1})
  end

  defp calibrate(fun),
    do: Enum.reduce(1..3, 1, fn _, count -> max(round(@round_seconds / fun.(count)), 1) end)

  @spec median([number]) :: number
  def median(times), do: Enum.at(Enum.sort(times), div(length(times), 2))

  @doc "Prints our time against the first peer's and the target, with the others beside, and returns the ratio."
  @spec report(String.t(), keyword([float]), number) :: float
  def report(name, [{_, ours}, {peer, theirs} | others], target) do
    ratio = median(ours) / median(theirs)
    rest = Enum.map_join(others, ", ", fn {label, times} -> "#{label} #{show(times)}" end)
    row(name, show(ours), "#{peer} #{show(theirs)}", ratio, target, rest)
  end

  @spec start_table(String.t()) :: :ok
  def start_table(hardware) do
    IO.puts("#{hardware}. Medians, ± half the interquartile range.\n")
    IO.puts("| Work | EXLA | Peer | Ratio | Target | Beside them |\n|---|---|---|---|---|---|")
  end

  @spec row(String.t(), String.t(), String.t(), float, number, String.t()) :: float
  def row(name, ours, theirs, ratio, target, rest \\ "") do
    IO.puts(
      "| #{name} | #{ours} | #{theirs} | #{digits(ratio)} | #{target}#{if ratio > target, do: " (missed)"} | #{rest} |"
    )

    Process.put(:rows, Process.get(:rows, []) ++ [{name, ratio, target}])
    ratio
  end

  # The spread is half the range between the quartiles.
  defp show(times) do
    {sorted, middle} = {Enum.sort(times), median(times)}
    quarter = div(length(times), 4)
    spread = (Enum.at(sorted, -1 - quarter) - Enum.at(sorted, quarter)) / 2 / middle

    {scale, unit} =
      Enum.find([{1, "s"}, {1.0e3, "ms"}], {1.0e6, "µs"}, &(middle * elem(&1, 0) >= 1))

    "#{digits(middle * scale)} #{unit} ±#{round(100 * spread)}%"
  end

  @spec digits(number) :: String.t()
  def digits(number) when number <= 0, do: "0"

  def digits(number),
    do: :erlang.float_to_binary(number / 1, decimals: max(2 - floor(:math.log10(number)), 0))
end
