# Serves sentence similarity from three nodes on one copy of the weights:
#
#     make run SCRIPT=examples/embeddings.exs [ARGS=folder]

Code.ensure_loaded?(Nx) || Mix.raise("this example needs Nx, which is not installed")
Code.require_file("support/peer.exs", __DIR__)
Code.require_file("embeddings/files.exs", __DIR__)

folder = Embeddings.Files.folder!(List.first(System.argv()))
[loader | survivors] = peers = Peer.start_connected(3)

for peer <- peers do
  Peer.call(peer, Code, :require_file, [Path.join(__DIR__, "embeddings/server.exs")])

  start =
    quote do: Embeddings.Server.start(unquote(folder), unquote("embeddings-#{System.pid()}"))

  IO.puts("#{peer.node} #{Peer.eval(peer, start, [])} the weights")
end

ask = fn ->
  for other <- [
        "A kitten is napping on a rug.",
        "The cat sat on the mat.",
        "Interest rates rose in March."
      ] do
    {node, cosine} =
      Peer.call(List.last(peers), Embeddings.Server, :similarity, [
        "A cat sleeps on the carpet.",
        other
      ])

    IO.puts("  #{:erlang.float_to_binary(cosine, decimals: 4)}  #{other}  (#{node})")
    cosine
  end
end

IO.puts("\nSimilarity to \"A cat sleeps on the carpet.\":")
before = ask.()

mib = Peer.call(hd(survivors), EXLA.Client, :get_memory_statistics, [:host]).shared / 2 ** 20

IO.puts(
  "\nAll nodes map one segment of #{round(mib)} MiB, which saves #{round(mib * length(survivors))} MiB."
)

Peer.kill(loader)
Process.sleep(200)
IO.puts("\nAfter killing #{loader.node}:")
ask.() == before || raise "the answers have changed"
Enum.each(survivors, &Peer.stop/1)
