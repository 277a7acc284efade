defmodule EXLA.LoweringPassesTest do
  use EXLA.Test.NxCase, async: true

  import EXLA.Test.Observe

  defp passes(fun, options) do
    run = fn -> EXLA.jit_apply(fun, [t(1)], [cache: false] ++ options) end
    task = Task.async(fn -> receive do: (:go -> run.()) end)
    session = :trace.session_create(__MODULE__, self(), [])
    :trace.function(session, {Code.ensure_loaded!(EXLA.Defn.Lower), :function, 3}, true, [:local])
    :trace.process(session, task.pid, true, [:call, :arity])
    send(task.pid, :go)
    Task.await(task, :infinity)
    delivered = :trace.delivered(session, :all)
    assert_receive {:trace_delivered, :all, ^delivered}, 60_000
    :trace.session_destroy(session)
    {:messages, messages} = Process.info(self(), :messages)
    Enum.count(messages, &(is_tuple(&1) and elem(&1, 0) == :trace and elem(&1, 1) == task.pid))
  end

  test "a function with several effects is lowered only once if it is given hooks" do
    twice = fn callback -> &(&1 |> observe(callback) |> Nx.add(1) |> observe(callback)) end
    assert passes(twice.(&Function.identity/1), []) == 2
    assert passes(twice.(:seen), hooks: %{seen: &Function.identity/1}) == 1
  end
end
