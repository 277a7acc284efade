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

  test "every link in the manual leads to a page, and to a heading there" do
    links =
      for page <-
            Enum.flat_map(~w(*.md bench/*.md docs/*.{md,livemd} lib/**/*.ex), &Path.wildcard/1),
          [_, file | anchor] <- Regex.scan(~r/\]\(([\w.\/-]*)(?:#([\w-]+))?\)/, File.read!(page)) do
        folder = if Path.extname(page) == ".ex", do: "docs", else: Path.dirname(page)
        {page, if(file == "", do: page, else: Path.join(folder, file)), anchor}
      end

    assert {"README.md", "./docs/serving.md", []} in links

    assert Enum.reject(links, fn {_page, target, anchor} ->
             File.regular?(target) and (anchor == [] or hd(anchor) in anchors(target))
           end) == []
  end

  # test/nx/python_test.exs runs the blocks of python.md, and bumblebee_test.exs that of serving.md.
  test "every other example in the manual is a doctest, or is quoted from a script" do
    unindented = &String.replace(&1, ~r/^ +/m, "")
    scripts = unindented.(Enum.map_join(Path.wildcard("examples/**/*.{exs,py}"), &File.read!/1))
    doctested = Enum.map_join(Path.wildcard("test/nx/*.exs"), &File.read!/1)

    for page <- ["README.md" | Path.wildcard("docs/*.md")] -- ~w(docs/python.md docs/serving.md) do
      text = File.read!(page)
      assert not (text =~ "iex>") or doctested =~ ~s(doctest_file\("#{page}"\))

      for [_, code] <- Regex.scan(~r/```(?:elixir|python)\n(.*?)```/s, text),
          do: assert(String.contains?(scripts, unindented.(code)), "#{page} has:\n#{code}")
    end
  end

  defp anchors(page) do
    for [_, heading] <- Regex.scan(~r/^#+ (.*)/m, File.read!(page)),
        do:
          heading
          |> String.downcase()
          |> String.replace(~r/[^\w -]/, "")
          |> String.replace(" ", "-")
  end
end
