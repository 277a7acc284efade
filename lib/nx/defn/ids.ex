defmodule EXLA.Defn.Ids do
  @moduledoc false
  # A node's id is a reference, and is all that tells the order in which callbacks were written, and
  # a loop's gradient from any other loop. References ascend only while one scheduler makes them.

  @doc "Runs `fun` on one scheduler, so that the nodes that it makes have ascending ids."
  @spec ascending((-> result)) :: result when result: term
  def ascending(fun) do
    previous = bind(:erlang.system_info(:scheduler_id))

    try do
      fun.()
    after
      bind(previous)
    end
  end

  # The flag is undocumented. Without it, ids are out of order only when the process migrates.
  defp bind(scheduler) do
    apply(:erlang, :process_flag, [:scheduler, scheduler])
  rescue
    ArgumentError -> 0
  end
end
