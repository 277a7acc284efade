defmodule Embeddings.Tokenizer do
  @moduledoc "BERT's uncased WordPiece."

  @type t :: %{String.t() => non_neg_integer}

  @spec load(Path.t()) :: t
  def load(folder) do
    folder
    |> Path.join("vocab.txt")
    |> File.read!()
    |> String.split("\n")
    |> Enum.with_index()
    |> Map.new()
  end

  @doc "Exactly `length` ids. The padding is 0."
  @spec encode(t, String.t(), pos_integer) :: [non_neg_integer]
  def encode(vocabulary, text, length) do
    words =
      text
      |> String.downcase()
      |> String.normalize(:nfd)
      |> String.replace(~r/\p{Mn}/u, "")
      |> String.replace(~r/[\p{P}\p{Han}$+<=>^`|~]/u, " \\0 ")
      |> String.split()

    ids = Enum.flat_map(words, &(pieces(vocabulary, &1, "") || [vocabulary["[UNK]"]]))
    ids = [vocabulary["[CLS]"] | Enum.take(ids, length - 2)] ++ [vocabulary["[SEP]"]]
    ids ++ List.duplicate(0, length - length(ids))
  end

  # Takes the longest known piece each time.
  defp pieces(_vocabulary, "", _prefix), do: []

  defp pieces(vocabulary, word, prefix) do
    splits = for at <- String.length(word)..1//-1, do: String.split_at(word, at)

    with {piece, rest} <- Enum.find(splits, &vocabulary[prefix <> elem(&1, 0)]),
         ids when is_list(ids) <- pieces(vocabulary, rest, "##"),
         do: [vocabulary[prefix <> piece] | ids]
  end
end
