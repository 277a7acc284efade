for file <- ~w(tokenizer model), do: Code.require_file("#{file}.exs", __DIR__)

defmodule Embeddings.Server do
  @moduledoc "One node's serving, on weights that all nodes share."

  alias Embeddings.{Model, Tokenizer}

  @batch 4
  @tokens 64

  @doc "Starts serving, and says whether this node had to load the weights."
  @spec start(Path.t(), String.t()) :: :opened | :loaded
  def start(folder, name) do
    weights = EXLA.Shared.open_or_publish(name, fn -> load(folder) end)
    vocabulary = Tokenizer.load(folder)

    serving =
      Nx.Serving.new(fn _options ->
        embed = EXLA.compile(&Model.embed/2, [Nx.template({@batch, @tokens}, :s32), weights])
        &embed.(Nx.Batch.pad(&1, @batch - &1.size), weights)
      end)
      |> Nx.Serving.client_preprocessing(fn texts ->
        {Nx.Batch.concatenate([
           Nx.tensor(Enum.map(texts, &Tokenizer.encode(vocabulary, &1, @tokens)))
         ]), nil}
      end)
      |> Nx.Serving.client_postprocessing(fn {embeddings, _}, _ -> {node(), embeddings} end)
      |> Nx.Serving.distributed_postprocessing(&EXLA.Shared.portable/1)

    {:ok, _} =
      Nx.Serving.start_link(
        serving: serving,
        name: __MODULE__,
        batch_size: @batch,
        batch_timeout: 5
      )

    Process.get(:weights, :opened)
  end

  defp load(folder) do
    Process.put(:weights, :loaded)
    EXLA.Shared.map_safetensors(folder)
  end

  @doc "Asks any node for the cosine of two texts."
  @spec similarity(String.t(), String.t()) :: {node, float}
  def similarity(one, other) do
    {node, embeddings} = Nx.Serving.batched_run({:distributed, __MODULE__}, [one, other])
    {node, Nx.to_number(Nx.dot(embeddings[0], embeddings[1]))}
  end
end
