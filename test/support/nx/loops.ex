defmodule EXLA.Test.Loops do
  @moduledoc false
  # Functions that never end, unless their argument is 0. Then they give 7.

  import Nx.Defn

  defn scalar(x), do: while(x, x != 0, do: Nx.max(x, 1)) + 7

  defn counting(x) do
    {x, _} = while({x, i = 0}, x != 0, do: {Nx.max(x, Nx.min(i, 1)), i + 1})
    x + 7
  end

  defn nested(x) do
    {x, _} =
      while {x, total = 0}, i <- 0..2 do
        {scalar(x) - 7, total + i}
      end

    x + 7
  end

  defn in_branch(x), do: if(x > 0, do: scalar(x), else: x + 7)

  defn on_matrices(x) do
    {x, m} =
      while {x, m = Nx.eye(64, type: :f32)}, x != 0 do
        {x, Nx.min(Nx.dot(m, m), 1)}
      end

    x + Nx.as_type(m[0][0], :s32) + 6
  end

  def all, do: [:scalar, :counting, :nested, :in_branch, :on_matrices]

  @doc "Starts a process that calls `fun`, and returns once its run is under way or in line."
  def start_caller(fun, waiting_in \\ {EXLA.Run, :await, 4}) do
    pid = spawn(fn -> Nx.default_backend(EXLA.Backend) && fun.() end)
    waiting = [current_function: waiting_in, status: :waiting]
    EXLA.Test.Helpers.eventually(fn -> Process.info(pid, Keyword.keys(waiting)) == waiting end)
    pid
  end

  @doc "Kills processes, and returns once all that monitors them has been told."
  def kill_all(pids) do
    Enum.each(pids, &Process.exit(&1, :kill))
    EXLA.Test.Helpers.eventually(fn -> pids -- Process.list() == pids end)
  end
end
