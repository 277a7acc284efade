# The GPU stage `models`. bench/README.md has the method and the options.

Code.require_file("support/load.exs", __DIR__)

Bench.Nodes.require_files(
  ~w(support/client architectures/catalogue architectures/program gpu_models/contest gpu_models/report)
)

alias Bench.GpuModels.{Contest, Report}
alias Bench.{Files, Options, Table}

System.put_env("BENCH_DEVICE", System.get_env("BENCH_DEVICE", "cuda"))
gpu? = System.fetch_env!("BENCH_DEVICE") == "cuda"
python = System.fetch_env!("BENCH_PYTHON")

find_missing =
  "import sys, importlib.util as u; print(*(n for n in sys.argv[1:] if not u.find_spec(n)))"

{missing, 0} = System.cmd(python, ["-c", find_missing | ~w(torch transformers numpy ml_dtypes)])

if String.trim(missing) != "" do
  Mix.raise(
    "The stage models needs these Python packages, which #{python} lacks: #{String.trim(missing)}. " <>
      "Install them, or name another Python in BENCH_PYTHON"
  )
end

{:ok, _} = Application.ensure_all_started(:bumblebee)
Nx.global_default_backend({EXLA.Backend, client: :host})
options = Bench.Client.jit_options(Bench.Client.chosen(if gpu?, do: :cuda, else: :device))
size = if gpu? and not Options.on?(:small), do: :full, else: :small
models = Enum.filter(Bench.Architectures.Catalogue.all(size), &Options.wanted?(&1.name))

each = fn contests, fun ->
  for one <- contests, result = Table.attempt(one.model.name, fn -> fun.(one) end), do: result
end

compile = fn contest ->
  try do
    {:ok, Contest.compile(contest, options)}
  catch
    kind, reason -> {kind, reason, __STACKTRACE__}
  end
end

compiled = fn %{task: task} ->
  case Task.await(task, :infinity) do
    {:ok, contest} -> contest
    {kind, reason, stacktrace} -> :erlang.raise(kind, reason, stacktrace)
  end
end

# Each side compiles its models side by side, which would take too long in turn. The peers have all
# finished before we start, since XLA's autotuning needs an idle GPU.
misses =
  for group <- Enum.chunk_every(models, System.schedulers_online()) do
    Files.with_scratch(fn folder ->
      started = Enum.map(group, &Contest.start(&1, folder))

      misses =
        started
        |> each.(&Contest.await/1)
        |> Enum.map(&%{model: &1.model, task: Task.async(fn -> compile.(&1) end)})
        |> each.(compiled)
        |> each.(&Report.print(Contest.run(&1), size == :full))

      Enum.each(started, &Contest.stop/1)
      misses
    end)
  end

Table.finish()
misses = List.flatten(misses)
misses == [] || Mix.raise("These were missed: #{Enum.join(misses, "; ")}")
