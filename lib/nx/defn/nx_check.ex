defmodule EXLA.Defn.NxCheck do
  @moduledoc false
  # Our gradients of loops and factorizations rest on private details of Nx, such as the names of
  # its axes. If those changed, the gradients would be wrong with no error. A version number does
  # not tell, so each node tries the Nx that it has, before it first compiles such a gradient.

  alias EXLA.Defn.{FactorCopies, GradientLoop, Ids, Scope}
  alias EXLA.{Client, CodeVersion}
  alias Nx.Defn.Composite
  alias Nx.LinAlg

  @doc "Whether a node marks a tensor that is being differentiated."
  @spec gradient?(Nx.Tensor.t()) :: boolean
  def gradient?(node), do: match?(%{op: :metadata, args: [_, %{Nx.Defn.Grad => _}]}, node.data)

  @doc "Raises if a program with a loop may get a wrong gradient. `marked?` is whether it has such a node."
  @spec verify!(boolean) :: :ok
  def verify!(marked?) do
    with nil <- Process.get(__MODULE__),
         true <- marked? or not once(:marks, &marks_gradients?/0),
         [_ | _] = failures <- failures() do
      raise EXLA.Error, reason: :unsupported, message: explain(failures)
    else
      _ -> :ok
    end
  end

  @doc "What `mix exla.doctor` says about gradients."
  @spec findings() :: [{String.t(), {:ok | :note | :problem, String.t()}}]
  def findings do
    verdict =
      case failures() do
        [] -> {:ok, "those of loops and factorizations are checked on Nx #{version()}"}
        failures -> {:problem, explain(failures)}
      end

    [{"Gradients", verdict}, {"Gradients under Nx.Defn.Evaluator", {:note, evaluator_faults()}}]
  end

  defp evaluator_faults do
    loops = if GradientLoop.nx_goes_forward?(), do: "while, eigh, "

    "Nx #{version()} gets those of #{loops}LU, solve and the determinant wrong, and only our compiler " <>
      "can see that. You get the evaluator by naming it, or by replacing the default defn options " <>
      "with some that have no :compiler"
  end

  defp explain(failures) do
    "EXLA cannot vouch for gradients of loops and factorizations on this Nx (#{version()}), since it " <>
      "does not recognize that of #{Enum.join(failures, ", ")}. Use Nx 0.12.1 or 0.13.1, or update EXLA"
  end

  defp version, do: Application.spec(:nx, :vsn)

  defp failures,
    do: once(:failures, fn -> for {name, check} <- checks(), !passes?(check), do: name end)

  defp once(name, fun) do
    version = CodeVersion.current()

    case :persistent_term.get({__MODULE__, name}, nil) do
      {^version, result} -> result
      _ -> tap(isolated(fun), &:persistent_term.put({__MODULE__, name}, {version, &1}))
    end
  end

  # The caller may be tracing, and has defaults of its own.
  defp isolated(fun) do
    {_pid, monitor} =
      spawn_monitor(fn ->
        Process.put(__MODULE__, :checking)
        Nx.default_backend(Nx.BinaryBackend)
        Nx.Defn.default_options([])
        exit({:shutdown, Ids.ascending(fun)})
      end)

    receive do
      {:DOWN, ^monitor, :process, _pid, {:shutdown, result}} -> result
      {:DOWN, ^monitor, :process, _pid, reason} -> exit(reason)
    end
  end

  # An error of ours, such as a lack of memory, says nothing about Nx.
  defp passes?(check) do
    check.()
  rescue
    error -> if is_struct(error, EXLA.Error), do: reraise(error, __STACKTRACE__), else: false
  end

  defp checks do
    [
      while: fn -> Nx.to_number(compiled_gradient(&GradientLoop.cube/1, 3.0)) == 27 end,
      QR: fn -> loops_left(&LinAlg.qr/1) == [] end,
      Cholesky: fn -> loops_left(&{LinAlg.cholesky(&1)}) == [] end,
      SVD: fn -> loops_left(&LinAlg.svd/1) == [] end,
      LU: fn -> loops_left(&LinAlg.lu/1) == [] and swaps_rows_back?() end,
      eigh: fn ->
        with(
          loops <- loops_left(&LinAlg.eigh/1),
          do: loops == [] or Enum.any?(loops, &refused?/1)
        )
      end
    ]
  end

  defp marks_gradients? do
    gradient = Nx.Defn.debug_expr_apply(&Nx.Defn.grad(&1, fn x -> Nx.sin(x) end), [1.0])
    Enum.any?(Scope.nodes(gradient, %{}), &gradient?/1)
  end

  # The loops that are left in a gradient, once Nx's copies of the factors are replaced.
  defp loops_left(factorize) do
    loss = fn a ->
      a
      |> factorize.()
      |> Tuple.to_list()
      |> Enum.map(&Nx.sum(Nx.sin(&1)))
      |> Enum.reduce(&Nx.add/2)
    end

    gradient = Nx.Defn.debug_expr_apply(&Nx.Defn.grad(&1, loss), [Nx.template({2, 2}, :f32)])
    substitutes = FactorCopies.substitutes(gradient, Client.fetch!(:host))
    for %{data: %{op: :while, args: loop}} <- Scope.nodes(gradient, substitutes), do: loop
  end

  defp refused?(loop), do: GradientLoop.forward?(loop) and GradientLoop.factorization?(loop)

  # P L U is the matrix itself. This P is not its own transpose.
  defp swaps_rows_back? do
    weights = Nx.iota({3, 3}, type: :f32)

    loss = fn a ->
      factors = Composite.flatten_list([LinAlg.lu(a)])
      factors |> Enum.reduce(&Nx.dot(&2, &1)) |> Nx.multiply(weights) |> Nx.sum()
    end

    gradient = compiled_gradient(loss, Nx.tensor([[1.0, 9, 1], [1, 1, 9], [9, 1, 1]]))
    Nx.to_number(Nx.all_close(Nx.backend_copy(gradient), weights, atol: 1.0e-3)) == 1
  end

  defp compiled_gradient(loss, x) do
    options = [compiler: EXLA, client: :host, engine: :native, cache: false]
    Nx.Defn.jit_apply(&Nx.Defn.grad(&1, loss), [x], options)
  end
end
