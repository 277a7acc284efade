defmodule Embeddings.Files do
  @moduledoc "Gets sentence-transformers/all-MiniLM-L6-v2 (Apache-2.0)."

  @compile {:no_warn_undefined, :httpc}

  @model "sentence-transformers/all-MiniLM-L6-v2"
  @names ~w(config.json vocab.txt model.safetensors)

  @doc "Returns `folder` if it has the model's files. Given `nil`, it downloads them once."
  @spec folder!(Path.t() | nil) :: Path.t()
  def folder!(nil) do
    folder = Path.join(:filename.basedir(:user_cache, "exla"), @model)
    File.mkdir_p!(folder)
    for name <- @names, not File.exists?(Path.join(folder, name)), do: download!(name, folder)
    folder
  end

  def folder!(folder) do
    for name <- @names,
        do: File.regular?(Path.join(folder, name)) || raise("#{folder} has no #{name}")

    Path.expand(folder)
  end

  defp download!(name, folder) do
    IO.puts(:stderr, "Downloading #{name}")
    Enum.each([:inets, :ssl], &Mix.ensure_application!/1)
    {:ok, _} = Application.ensure_all_started([:inets, :ssl])
    url = "https://huggingface.co/#{@model}/resolve/main/#{name}"
    partial = Path.join(folder, "#{name}.#{System.pid()}")

    case :httpc.request(:get, {url, []}, [], stream: to_charlist(partial)) do
      {:ok, :saved_to_file} -> File.rename!(partial, Path.join(folder, name))
      {:ok, {{_, status, _}, _, _}} -> raise "cannot download #{url}: status #{status}"
      {:error, reason} -> raise "cannot download #{url}: #{inspect(reason)}"
    end
  end
end
