defmodule EXLA.Backend.Jit do
  @moduledoc false
  # Hands the compiler what is too much for single ops: reducers, and blocks that have loops. This is
  # the backend's only use of the compiler.

  alias EXLA.Backend.Placement
  alias EXLA.Defn
  alias EXLA.Defn.Options
  alias Nx.Tensor

  @doc "Compiles and runs `fun` where its arguments are. It takes them as one tuple."
  @spec run(function, [Tensor.t()], keyword) :: term
  def run(fun, arguments, options \\ []) do
    options = [on_conflict: :force] ++ options ++ options(arguments)
    EXLA.jit_apply(fun, [undonated(arguments)], options)
  end

  @doc """
  Like `run/3`, for a function that need not be pure: it is traced on every call, and the cache
  goes by its expression.
  """
  @spec trace_and_run(function, [Tensor.t()]) :: {:ok, term} | :untraceable
  def trace_and_run(fun, arguments) do
    step = &Defn.compile_expression/4

    with {:ok, run} <- Defn.intercept(fun, [undonated(arguments)], options(arguments), step) do
      [result] = run.([Enum.map(arguments, &fn -> &1 end)])
      {:ok, result}
    end
  end

  defp options(arguments),
    do: Options.own([cache: true] ++ Placement.of(arguments), :expect_many_shapes, true)

  defp undonated(arguments),
    do: arguments |> Enum.map(&Map.replace(&1, :donatable?, false)) |> List.to_tuple()
end
