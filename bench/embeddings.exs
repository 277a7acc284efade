for file <- ~w(files tokenizer model),
    do: Code.require_file("../examples/embeddings/#{file}.exs", __DIR__)

defmodule Bench.Embeddings do
  @moduledoc "A real model's forward pass, checked against the transformers library."

  import Bench

  alias Embeddings.{Files, Model, Tokenizer}

  @label "MiniLM forward pass, 8×64 tokens"
  @texts [
    "A cat sleeps on the carpet.",
    "Interest rates rose by 0.25% in March, didn't they?",
    "Crème brûlée at the café costs $7.",
    "Electroencephalography is unpronounceable",
    "東京 is a city",
    "",
    "x <= y || z_1 ^ 2",
    String.duplicate("This text is far too long to fit. ", 20)
  ]

  @spec run() :: term
  def run, do: if(wanted?(@label), do: compare(Files.folder!(nil)))

  defp compare(folder) do
    vocabulary = Tokenizer.load(folder)
    weights = Nx.backend_copy(Files.weights(folder), EXLA.Backend)

    ids = Nx.tensor(Enum.map(@texts, &Tokenizer.encode(vocabulary, &1, 64)))
    embed = EXLA.jit(&Model.embed/2)

    others =
      for {label, peer} <- [JAX: "jax", PyTorch: "torch"] do
        theirs = Nx.tensor(ask(peer, ["prepare_embedding", folder, @texts, 64]))

        cosine =
          theirs
          |> Nx.multiply(embed.(ids, weights))
          |> Nx.sum(axes: [1])
          |> Nx.reduce_min()
          |> Nx.to_number()

        cosine >= 0.9999 || raise "an embedding has a cosine of only #{cosine} with #{label}'s"
        {label, &ask(peer, ["time", &1])}
      end

    report(
      @label,
      measure([ours: local(fn -> embed.(ids, weights) end)] ++ others, rounds: 21),
      1.05
    )
  end
end
