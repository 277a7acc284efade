defmodule EXLA.LoopGradientsTest do
  use EXLA.Test.NxCase, async: true

  import Nx.Defn

  require Peer

  # Nx has had the right order of rounds since it has had `donatable/1`.
  @mended? not function_exported?(Code.ensure_loaded!(Nx), :donatable, 1)

  defn power(x, n) do
    {power, _, _} = while({power = 1.0, x, n}, n > 0, do: {power * x, x, n - 1})
    power
  end

  # The rounds' Jacobians do not commute, and the gradient does not fade.
  defn recur({h, w}, options) do
    {h, _} =
      while {h, w}, i <- 1..options[:rounds], unroll: options[:unroll] do
        {h + 0.05 * Nx.sin(Nx.dot(w, h) + i), w}
      end

    Nx.sum(h * h)
  end

  defn nested({h, w}, options) do
    {h, _} =
      while {h, w}, row <- w, unroll: options[:unroll] do
        {h, _} =
          while {h, w}, _j <- 1..2, unroll: options[:unroll] do
            {Nx.tanh(Nx.dot(w, h)), w}
          end

        {h * row + h, w}
      end

    Nx.sum(h)
  end

  test "the check of Nx makes its ids on one scheduler, however busy the node is" do
    {verdicts, schedulers} =
      Peer.on start_peer(args: ~w(+S 4:4)) do
        burst = fn -> Enum.sum(Enum.to_list(1..:rand.uniform(20_000))) && Process.sleep(1) end
        for _ <- 1..6, do: spawn(fn -> Stream.run(Stream.repeatedly(burst)) end)
        :erlang.trace_pattern({Code.ensure_loaded!(Nx.Defn.Expr), :id, 0}, true, [:local])
        tracer = spawn(fn -> Process.sleep(:infinity) end)
        :erlang.trace(:new_processes, true, [:call, :scheduler_id, tracer: tracer])

        verdicts =
          for _ <- 1..3 do
            :persistent_term.erase({EXLA.Defn.NxCheck, :failures})
            [{"Gradients", {verdict, _text}} | _] = EXLA.Defn.NxCheck.findings()
            verdict
          end

        {:messages, calls} = Process.info(tracer, :messages)
        {verdicts, Enum.uniq(for {:trace, pid, :call, _, id} <- calls, do: {pid, id})}
      end

    assert {verdicts, length(schedulers)} == {[:ok, :ok, :ok], 3}
  end

  defp assert_as_unrolled(fun, options) do
    input = {t([0.3, -0.8]), t([[0.5, -1.0], [0.9, 0.4]])}
    gradient = fn unroll -> &grad(&1, fn x -> fun.(x, [unroll: unroll] ++ options) end) end
    expected = EXLA.jit_apply(gradient.(true), [input])

    for client <- [:host, :device],
        do:
          assert_close(
            EXLA.jit_apply(gradient.(false), [input], client: client),
            expected,
            1.0e-4
          )
  end

  test "a power has its derivative, for a number of rounds that is known only as it runs" do
    for {n, slope} <- [{0, 0.0}, {1, 1.0}, {3, 27.0}, {9, 59_049.0}] do
      rounds = t(n)
      assert_values(grad(t(3.0), &power(&1, rounds)), slope)
    end
  end

  test "a recurrence has the gradient of its unrolled form, across checkpoints" do
    for rounds <- [2, 8, 9, 64, 139], do: assert_as_unrolled(&recur/2, rounds: rounds)
  end

  test "so do nested loops over a tensor's rows", do: assert_as_unrolled(&nested/2, [])

  defn lookalike(x) do
    while {a = x, i = 0, g = 1.0, h = 0.0}, i < 3 do
      {a * 2, i + 1, g * a, h + g}
    end
  end

  test "a loop that only has the form of a gradient runs forwards" do
    assert_values(elem(lookalike(t(3.0)), 3), 1.0 + 3 + 18)
  end

  test "a loop over f64 is refused by name" do
    assert_raise ArgumentError, ~r/cannot differentiate a while over f64/, fn ->
      grad({Nx.f64([1, 2]), Nx.eye(2, type: :f64)}, &recur(&1, rounds: 2, unroll: false))
    end
  end

  if @mended? do
    test "a second derivative is refused" do
      assert_raise ArgumentError, ~r/no correct gradient for the gradient of a while/, fn ->
        grad(t(3.0), fn x -> grad(x, &power(&1, 3)) end)
      end
    end
  else
    test "a second derivative is right" do
      assert_values(grad(t(3.0), fn x -> grad(x, &power(&1, 3)) end), 18.0)
    end
  end
end
