defmodule EXLA.ProgramsTest do
  # Random whole programs, compiled on each engine, against their op-by-op results. A failure gives
  # its seed, and the smallest program that fails as a call to paste.
  #
  #   EXLA_TEST_LONG=1        10,000 programs on each engine
  #   EXLA_TEST_PROGRAMS=500  so many programs
  #   EXLA_TEST_SEED=7        the first seed; each program takes the next
  #   EXLA_TEST_ENGINES=xla   some of native, xla, device and gpu, with commas between
  use ExUnit.Case, async: true

  import EXLA.Test.Helpers, only: [rounds: 2]

  alias EXLA.Test.Programs.{Bounded, Check, Generator, Program, Reference, Runner, Shrink}
  alias EXLA.Test.Values

  # Starting XLA's compiler costs more than a program does, so there several share a compilation.
  engines = [
    {"native", [client: :host, engine: :native], 400, 1},
    {"xla", [client: :host, engine: :xla], 60, 10},
    {"device", [client: :device], 30, 10},
    # What a GPU gets, with its rewrites applied at any size.
    {"gpu", [client: :device, target: :cuda, without_rules: [:size_thresholds]], 60, 10}
  ]

  chosen = String.split(System.get_env("EXLA_TEST_ENGINES", "native,xla,device,gpu"), ",")

  for name <- chosen do
    {_, options, short, together} =
      List.keyfind(engines, name, 0) || raise "EXLA_TEST_ENGINES has no engine #{inspect(name)}"

    @tag xla: name == "xla"
    test "random programs give their op-by-op results on #{name}" do
      first = setting("EXLA_TEST_SEED", 1)
      count = setting("EXLA_TEST_PROGRAMS", rounds(unquote(short), 10_000))

      reports =
        first..(first + count - 1)
        |> Runner.failures(unquote(options), unquote(together))
        |> Stream.map(&Runner.report(Runner.shrink(&1, unquote(options)), unquote(options)))
        |> Enum.take(3)

      Runner.stop()
      assert reports == [], Enum.join(reports, "\n")
    end
  end

  test "what a random program makes before a loop runs once, whatever made it" do
    {first, options} = {setting("EXLA_TEST_SEED", 1), [client: :host, engine: :native]}
    programs = Enum.map(first..(first + rounds(200, 5000)), &{&1, Generator.before_a_loop(&1)})

    for {seed, program} <- programs do
      executable = EXLA.Executable.compile(Program.to_graph([program]), options)
      from_the_end = Enum.reverse(EXLA.Executable.listing(executable))
      {each_round, ["while" | _]} = Enum.split_while(from_the_end, &(&1 != "while"))
      each_round = each_round |> Enum.reverse() |> Enum.take_while(&String.starts_with?(&1, " "))
      # Two steps count the rounds, and one selects each result.
      {_, :while, _, loop} = List.last(program.steps)
      own = 2 + length(loop[:body].steps)
      assert length(each_round) <= own, "seed #{seed}: #{inspect(each_round)}"
      assert {seed, Check.verdicts([program], options)} == {seed, [:ok]}
    end

    made = for {_, program} <- programs, step <- Enum.drop(program.steps, -1), do: elem(step, 1)
    assert [:top_k, :branch, :while] -- made == []
  end

  for {core, count, kernels} <- [
        {:layer, 60, ["streamed", "transposed", "thin, by columns", "packed", ", and 2 ops"]},
        {:attention, 60, ["f32, few", "bf16, many", "values)", "  attention", "compiled loop"]},
        {:convolution, 30, ["Winograd, and", "lanewise", "packed, and"]},
        {:short_rows, 20, ["sort", "argmax"]},
        {:long_rows, 20, ["inner", "tiny", "top_k", "window"]},
        {:small_systems, 20, ["solve", "determinant", "fft", "tiny"]}
      ] do
    test "random programs around the core #{core} give their op-by-op results" do
      {first, options} = {setting("EXLA_TEST_SEED", 1), [client: :host, engine: :native]}

      steps =
        Enum.flat_map(first..(first + rounds(unquote(count), 2000)), fn seed ->
          program = Generator.around(unquote(core), seed)
          assert {seed, Check.verdicts([program], options)} == {seed, [:ok]}
          EXLA.Executable.listing(EXLA.Executable.compile(Program.to_graph([program]), options))
        end)

      for kernel <- unquote(kernels), do: assert(Enum.join(Enum.uniq(steps), "\n") =~ kernel)
    end
  end

  describe "the generator" do
    test "makes the same programs on every machine" do
      assert :erlang.phash2(Enum.map(1..20, &Generator.program/1)) == 131_556_797
    end

    test "makes programs of 2 to 40 ops, with every kind of step" do
      programs = Enum.map(1..1000, &Generator.program/1)
      assert programs |> Enum.map(&Program.op_count/1) |> Enum.min_max() == {2, 40}
      steps = Enum.flat_map(programs, &Program.all_steps/1)
      nested = for step <- steps, block <- Program.blocks(step), inner <- block.steps, do: inner
      names = &(&1 |> Enum.map(fn step -> elem(step, 1) end) |> Enum.uniq())

      assert ~w(constant put_slice pad transpose window_sum conv dot gather indexed_add sort top_k
                cumulative_sum reduce window_reduce as_type)a -- names.(steps) == []

      assert ~w(while branch put_slice)a -- names.(nested) == []
      assert Enum.any?(steps, fn {_, _, _, options} -> options[:shape] == {8192} end)
    end

    test "leaves most results exact, and few with no bound at all" do
      results =
        for program <- Enum.map(1..150, &Generator.program/1),
            result <- Program.results(Reference.values(program), program),
            do: result.error

      unbounded = Enum.count(results, &(&1 && not Bounded.any?(Bounded.finite(&1))))
      assert Enum.count(results, &is_nil/1) > 0.7 * length(results)
      assert unbounded < 0.1 * length(results)
    end
  end

  test "attention's results have tight bounds, so that a wrong weight would show" do
    tight =
      Enum.count(1..20, fn seed ->
        program = Generator.around(:attention, seed)
        [%{error: error} | _] = Program.results(Reference.values(program), program)
        error == nil or not Bounded.any?(Bounded.run(:greater, [error, 0.1]))
      end)

    assert tight >= 15
  end

  describe "the comparison" do
    test "wants an exact result to the last bit, and an approximate one within its bound" do
      assert differs?(:divide, [41.0, 41.0], 0.99999994)
      assert differs?(:negate, [0.0], 0.0)
      assert differs?(:exp, [1.0], 2.7184)
      assert differs?(:exp, [95.0], 3.0e38)
      refute differs?(:exp, [1.0], 2.718283)
    end

    test "gives up on a step only where the error could cross it" do
      [exponential] = Bounded.op(:exp, [Bounded.exact(f32([0.0, 0.5]))], [])
      [floor] = Bounded.op(:floor, [exponential], [])
      assert Check.difference(floor, f32([0.0, 1.0])) == nil
      assert Check.difference(floor, f32([1.0, 2.0])) =~ "has 2.0 at 1, and should have 1.0"
    end
  end

  test "a failure shrinks to the ops that cause it" do
    has_dot? = fn program -> Enum.any?(Program.all_steps(program), &(elem(&1, 1) == :dot)) end
    programs = Stream.map(1..1000, &Generator.program/1)
    large = Enum.find(programs, &(has_dot?.(&1) and Program.op_count(&1) > 25))
    smallest = Shrink.smallest(large, has_dot?, &Check.leaves/1)

    assert Program.op_count(smallest) == 1
    assert {^smallest, _} = Code.eval_string(Program.format(smallest))
  end

  defp differs?(name, operands, actual) do
    [expected] = Bounded.op(name, Enum.map(operands, &Bounded.exact(f32(&1))), [])
    Check.difference(expected, f32(actual)) != nil
  end

  defp f32(values), do: Values.buffer({{:f, 32}, values})

  defp setting(name, default), do: String.to_integer(System.get_env(name, "#{default}"))
end
