# Draws docs/speed.svg from the table of models in docs/performance.md.

Code.require_file("support/load.exs", __DIR__)
Bench.Nodes.require_files(["support/chart"])

[_, table] = Regex.run(~r/^## Models\n.*?\|---\|\n(.*?)\n\n/ms, File.read!("docs/performance.md"))

rows =
  for line <- String.split(table, "\n") do
    [work, _time, _peer, ratio | _] = String.split(line, ~r/ *\| */, trim: true)
    {work, String.to_float(ratio), nil}
  end

File.write!("docs/speed.svg", Bench.Chart.svg(rows))
