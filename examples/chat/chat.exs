defmodule Chat do
  @moduledoc "Streams answers from a quantized model."

  @spec serving(Path.t(), Path.t()) :: Nx.Serving.t()
  def serving(gguf, tokenizer_folder) do
    {:ok, model} = EXLA.GGUF.load_model(gguf)
    {:ok, tokenizer} = Bumblebee.load_tokenizer({:local, tokenizer_folder}, type: :gpt2)
    config = Bumblebee.configure(model.generation_config, max_new_tokens: 1024)

    Bumblebee.Text.generation(model, tokenizer, config,
      stream: true,
      compile: [batch_size: 1, sequence_length: [64, 256, 1024]],
      preallocate_params: true,
      defn_options: [compiler: EXLA]
    )
  end

  @spec prompt(String.t()) :: String.t()
  def prompt(question), do: "<|im_start|>user\n#{question}<|im_end|>\n<|im_start|>assistant\n"
end
