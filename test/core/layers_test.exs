defmodule EXLA.LayersTest do
  # `mix xref` would also count a module's name as a dependency, and the compiler must name the
  # backend of the tensors that it makes. So these look at the calls in the compiled modules.
  use ExUnit.Case, async: true

  setup_all do
    {:ok, modules} = :application.get_key(:exla, :modules)
    ours = Enum.filter(modules, &layer/1)

    calls =
      for module <- ours,
          {:ok, {_, imports: imports}} = :beam_lib.chunks(:code.which(module), [:imports]),
          {callee, _name, _arity} <- imports,
          callee in ours and callee != module,
          uniq: true,
          do: {module, callee}

    assert {EXLA.Pointer, EXLA.DeviceBuffer} in calls
    %{calls: calls}
  end

  defp layer(module) do
    source = Path.relative_to_cwd(to_string(module.module_info(:compile)[:source]))
    with ["lib", layer | _] <- Path.split(source), do: layer, else: (_ -> nil)
  end

  test "no modules call each other in a circle", %{calls: calls} do
    graph = :digraph.new()

    for {caller, callee} <- calls do
      Enum.each([caller, callee], &:digraph.add_vertex(graph, &1))
      :digraph.add_edge(graph, caller, callee)
    end

    assert :digraph_utils.cyclic_strong_components(graph) == []
  end

  test "the core calls nothing above it", %{calls: calls} do
    assert for({from, to} <- calls, layer(from) == "core", layer(to) != "core", do: {from, to}) ==
             []
  end
end
