defmodule EXLA.DocsTest do
  use ExUnit.Case, async: true

  test "every public module and function has docs" do
    {:ok, modules} = :application.get_key(:exla, :modules)

    public =
      for module <- modules,
          {:docs_v1, _, _, _, module_doc, _, entries} = Code.fetch_docs(module),
          module_doc != :hidden,
          {name, doc} <- [
            {:moduledoc, module_doc}
            | for({{:function, name, _}, _, _, doc, _} <- entries, do: {name, doc})
          ],
          do: {module, name, doc}

    assert {EXLA.Pointer, :export} in Enum.map(public, &Tuple.delete_at(&1, 2))
    assert for({module, name, :none} <- public, do: {module, name}) == []
  end
end
