defmodule Bench.Models do
  @moduledoc "The same programs as in peers.py."

  import Nx.Defn

  defn tiny(x, y), do: x * y + 1
  defn matmul(x, y), do: Nx.dot(x, y)
  defn conv(x, kernel), do: Nx.conv(x, kernel, padding: :same)

  defn softmax(x) do
    e = Nx.exp(x - Nx.reduce_max(x, axes: [-1], keep_axes: true))
    e / Nx.sum(e, axes: [-1], keep_axes: true)
  end

  defnp norm(x) do
    centred = x - Nx.mean(x, axes: [-1], keep_axes: true)
    centred * Nx.rsqrt(Nx.mean(centred * centred, axes: [-1], keep_axes: true) + 1.0e-5)
  end

  defn mlp_step(x, y, w0, w1, w2) do
    {g0, g1, g2} =
      grad({w0, w1, w2}, fn {w0, w1, w2} ->
        hidden = x |> Nx.dot(w0) |> Nx.tanh() |> Nx.dot(w1) |> Nx.tanh()
        Nx.mean((Nx.dot(hidden, w2) - y) ** 2)
      end)

    {w0 - 0.01 * g0, w1 - 0.01 * g1, w2 - 0.01 * g2}
  end

  defnp heads(x, w),
    do: x |> Nx.dot(w) |> Nx.reshape({8, 128, 4, 64}) |> Nx.transpose(axes: [0, 2, 1, 3])

  defn transformer(x, wq, wk, wv, wo, up, down) do
    normed = norm(x)
    weights = softmax(Nx.dot(heads(normed, wq), [3], [0, 1], heads(normed, wk), [3], [0, 1]) / 8)
    mixed = Nx.dot(weights, [3], [0, 1], heads(normed, wv), [2], [0, 1])
    x = x + (mixed |> Nx.transpose(axes: [0, 2, 1, 3]) |> Nx.reshape(x) |> Nx.dot(wo))
    x + (x |> norm() |> Nx.dot(up) |> Nx.max(0) |> Nx.dot(down))
  end
end

defmodule Bench.DoNothing do
  @moduledoc "A compiler that shows what a call costs in Nx itself."

  @spec __jit__(term, term, function, list, keyword) :: list
  def __jit__(_key, _vars, _fun, _arguments, _options), do: [nil]
end

defmodule Bench.Compiled do
  @moduledoc "Compiled programs, the cost of calling them, and the cost of compiling them."

  import Bench

  @spec run() :: term
  def run do
    programs()
    if wanted?("cached call, 200 parameters"), do: parameters()
    for nodes <- [1000, 10_000], wanted?("lowering #{nodes} nodes"), do: lowering(nodes)
    if wanted?("warm start"), do: warm_start()
  end

  @spec programs() :: term
  def programs do
    weights = &Enum.map(&1, fn shape -> {shape, 1 / :math.sqrt(elem(shape, 0))} end)

    for {label, name, inputs, target} <- [
          {"cached call, tiny function", :tiny, [{{8}, 1}, {{8}, 1}], 0.75},
          {"compiled matmul, 1024×1024", :matmul, [{{1024, 1024}, 1}, {{1024, 1024}, 1}], 1.05},
          {"compiled softmax, 1024×1024", :softmax, [{{1024, 1024}, 1}], 1.05},
          {"compiled convolution", :conv, [{{8, 32, 32, 32}, 1}, {{64, 32, 3, 3}, 0.1}], 1.05},
          {"compiled MLP training step", :mlp_step,
           [{{128, 784}, 1}, {{128, 10}, 1}] ++ weights.([{784, 512}, {512, 256}, {256, 10}]),
           1.05},
          {"compiled transformer block", :transformer,
           [
             {{8, 128, 256}, 1}
             | weights.(List.duplicate({256, 256}, 4) ++ [{256, 1024}, {1024, 256}])
           ], 1.05}
        ],
        wanted?(label) do
      inputs = for {shape, scale} <- inputs, do: random(shape, scale)
      fun = EXLA.jit(Function.capture(Bench.Models, name, length(inputs)))
      others = peers([JAX: "jax"], "jit_#{name}", inputs, apply(fun, inputs))

      report(
        label,
        measure([ours: local(fn -> apply(fun, inputs) end)] ++ others, rounds: 21),
        target
      )
    end
  end

  defp parameters do
    inputs = for _ <- 1..200, do: Nx.add(Nx.iota({8}), :rand.uniform())
    map = inputs |> Enum.with_index(&{"p#{&2}", &1}) |> Map.new()
    total = &Enum.reduce(Map.values(&1), fn x, sum -> Nx.add(sum, x) end)
    {fun, nothing} = {EXLA.jit(total), Nx.Defn.jit(total, compiler: Bench.DoNothing)}
    ours = ["whole call": local(fn -> fun.(map) end), "Nx alone": local(fn -> nothing.(map) end)]

    [whole, nx, jax] =
      measure(ours ++ peers([JAX: "jax"], "jit_parameters", inputs, fun.(map)), rounds: 21)

    report(
      "cached call, 200 parameters, less Nx",
      [{:ours, Enum.zip_with(elem(whole, 1), elem(nx, 1), &-/2)}, jax, whole, nx],
      0.75
    )
  end

  # Runs `fun` and returns the measurements of its compilation.
  defp compilation(fun) do
    :telemetry.attach(__MODULE__, [:exla, :compilation], &__MODULE__.forward/4, self())
    Task.await(Task.async(fun), :infinity)
    :telemetry.detach(__MODULE__)
    receive do: ({:compiled, measurements} -> measurements)
  end

  @spec forward(term, map, map, pid) :: term
  def forward(_event, measurements, _metadata, pid), do: send(pid, {:compiled, measurements})

  defp layers(x, w, count) do
    Enum.reduce(1..count, x, fn _, x ->
      x |> Nx.dot(w) |> Nx.add(x) |> Nx.tanh() |> Nx.multiply(x)
    end)
  end

  defp lowering(nodes) do
    template = Nx.template({16, 16}, :f32)

    runs =
      for _ <- 1..3 do
        compilation(fn ->
          EXLA.compile(&layers(&1, &2, div(nodes, 4)), [template, template], cache: false)
        end)
      end

    report(
      "lowering #{nodes} nodes",
      [
        ours: Enum.map(runs, &(&1.lower_time / 1.0e6)),
        XLA: Enum.map(runs, &((&1.compile_time - &1.lower_time) / 1.0e6))
      ],
      0.1
    )
  end

  defp warm_start do
    path = Path.join(System.tmp_dir!(), "exla_bench_cache_#{System.pid()}")

    templates =
      for shape <- [{8, 128, 256} | List.duplicate({256, 256}, 4)] ++ [{256, 1024}, {1024, 256}],
          do: Nx.template(shape, :f32)

    block = fn x, weights -> apply(Bench.Models, :transformer, [x | Tuple.to_list(weights)]) end
    gradient = fn x, weights -> Nx.Defn.grad(weights, &Nx.sum(block.(block.(x, &1), &1))) end

    start = fn _ ->
      :ets.delete_all_objects(EXLA.Cache)

      compilation(fn ->
        EXLA.compile(gradient, [hd(templates), List.to_tuple(tl(templates))], cache: path)
      end).compile_time / 1.0e6
    end

    [compile, load] =
      measure([compile: &(File.rm(path) && start.(&1)), ours: start], count: 1, rounds: 5)

    report("warm start from disk", [load, compile], 0.1)
    File.rm(path)
  end
end
