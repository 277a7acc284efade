defmodule Bench.Eager do
  @moduledoc "Single ops, linear algebra, copies and memory."

  import Bench

  @spec run() :: term
  def run do
    if wanted?("eager add, f32[8]"), do: tiny()
    if wanted?("first add on a new shape"), do: new_shape()
    ops(PyTorch: "torch", NumPy: "numpy")
    for size <- [200, 1000], do: linear_algebra(size)
    if wanted?("64 MiB binary"), do: copies()
    if wanted?("peak memory"), do: memory()
  end

  defp tiny do
    [x, y] = inputs = [random({8}), random({8})]
    [a, b] = Enum.map(inputs, &Nx.backend_copy/1)
    others = peers([PyTorch: "torch", JAX: "jax", NumPy: "numpy"], "add", inputs, Nx.add(x, y))

    times =
      measure(
        [ours: local(fn -> Nx.add(x, y) end), "Nx.BinaryBackend": local(fn -> Nx.add(a, b) end)] ++
          others
      )

    report("eager add, f32[8]", List.delete_at(times, 1), 0.5)
    report("eager add, f32[8], on Nx alone", Enum.take(times, 2), 1.0)
  end

  defp new_shape do
    next = :counters.new(1, [])

    fresh = fn count ->
      for _ <- 1..count, do: :counters.add(next, 1, 1) && 10 + :counters.get(next, 1)
    end

    ours = fn count ->
      tensors = for size <- fresh.(count), do: Nx.broadcast(1.0, {size})
      time(fn -> Enum.each(tensors, &Nx.add(&1, &1)) end, 1) / count
    end

    report(
      "first add on a new shape",
      measure([ours: ours, JAX: &ask("jax", ["time_new_shapes", fresh.(&1)])], count: 3),
      0.01
    )
  end

  @spec ops(keyword) :: term
  def ops(libraries) do
    work = [
      add: &Nx.add/2,
      exp: &Nx.exp/1,
      sum: &Nx.sum/1,
      transpose: &Nx.transpose/1,
      matmul: &Nx.dot/2
    ]

    ratios =
      for {name, fun} <- work,
          {side, power} <- [{100, "⁴"}, {1000, "⁶"}, {3163, "⁷"}],
          label = "eager #{name}, 10#{power}",
          wanted?(label) do
        inputs =
          for _ <- 1..elem(Function.info(fun, :arity), 1), do: Nx.add(random({side, side}), 0.5)

        others = peers(libraries, "#{name}", inputs, apply(fun, inputs))
        report(label, measure([ours: local(fn -> apply(fun, inputs) end)] ++ others), 1.5)
      end

    [{peer, _} | _] = libraries

    if length(ratios) == 15,
      do: row("eager ops, geometric mean", "", "#{peer}", Enum.product(ratios) ** (1 / 15), 1.0)
  end

  defp linear_algebra(size) do
    # Its determinant is near 1, and it is well conditioned.
    general = Nx.add(random({size, size}, 0.1 / :math.sqrt(size)), Nx.eye(size))
    symmetric = Nx.dot(general, [1], general, [1])

    for {name, inputs, checked} <- [
          {:qr, [general], {1, 1}},
          {:eigh, [symmetric], {0, 0}},
          {:svd, [general], {1, 1}},
          {:lu, [general], {2, 2}},
          {:cholesky, [symmetric], {0, 0}},
          {:solve, [general, symmetric], {0, 0}},
          {:determinant, [general], {0, 0}}
        ],
        label = "linalg #{name}, #{size}×#{size}",
        wanted?(label) do
      ours = fn -> apply(Nx.LinAlg, name, inputs) end

      report(
        label,
        measure(
          [ours: local(ours)] ++ peers([PyTorch: "torch"], "#{name}", inputs, ours.(), checked)
        ),
        1.25
      )
    end
  end

  defp copies do
    data = :binary.copy(:rand.bytes(1024), 65_536)
    tensor = Nx.from_binary(data, :f32)
    ^data = Nx.to_binary(tensor)

    [inward, outward, copy] =
      measure(
        ours: local(fn -> Nx.from_binary(data, :f32) end),
        ours: local(fn -> Nx.to_binary(tensor) end),
        copy: local(fn -> :binary.copy(data) end)
      )

    report("64 MiB binary to tensor", [inward, copy], 1.2)
    report("64 MiB binary from tensor", [outward, copy], 1.2)
  end

  defp memory do
    peer = Peer.start()

    resident = fn field ->
      with [_, kib] <- Regex.run(~r/#{field}:\s+(\d+)/, File.read!("/proc/#{peer.os_pid}/status")),
           do: String.to_integer(kib) / 1024
    end

    Peer.call(peer, EXLA.Client, :fetch!, [:host])
    idle = resident.("VmRSS")

    loop =
      "x = Nx.broadcast(Nx.tensor(1.0, backend: EXLA.Backend), {4_194_304}); Nx.to_number(Enum.reduce(1..10_000, x, fn _, sum -> Nx.add(sum, x) end)[0])"

    {10_001.0, _} = Peer.call(peer, Code, :eval_string, ["(fn -> #{loop} end).()"])
    growth = resident.("VmHWM") - idle
    Peer.stop(peer)

    row(
      "peak memory of 10,000 adds on 16 MiB",
      "#{round(growth)} MiB",
      "limit 512 MiB",
      growth / 512,
      1.0
    )
  end
end
