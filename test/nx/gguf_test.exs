defmodule EXLA.GGUFTest do
  use EXLA.Test.NxCase, async: true

  import Peer, only: [on: 3]

  alias EXLA.Shared
  alias EXLA.Test.{GGUF, Sharing}

  @moduletag :tmp_dir
  @sample "test/fixtures/blocks.gguf"
  @formats ~w(q4_0 q4_1 q5_0 q5_1 q8_0 q2_k q3_k q4_k q5_k q6_k)

  describe "a file from GGUF's own package" do
    setup do: Shared.map_gguf(@sample)

    test "has its bits in every format, on every engine", %{tensors: tensors} do
      for format <- @formats do
        {tensor, expected} = {tensors[format], Nx.negate(tensors[format <> ".values"])}
        assert inspect(tensor) =~ ~r/f32\[3\]\[256\]\n.*quantized as #{format}/s
        assert Nx.to_binary(tensor) == Nx.to_binary(tensors[format <> ".values"])

        for options <- [[engine: :native], [engine: :xla], [client: :device]] do
          assert Nx.to_binary(EXLA.jit_apply(&Nx.negate/1, [tensor], options)) ==
                   Nx.to_binary(expected),
                 "#{format} with #{inspect(options)}"
        end
      end
    end

    test "multiplies in every format", %{tensors: tensors} do
      for format <- @formats, rows <- [1, 5] do
        # These lose nothing in eight bits.
        x = Nx.iota({rows, 256}) |> Nx.multiply(127) |> Nx.remainder(32 * 127) |> Nx.min(127)
        expected = Nx.dot(x, [1], tensors[format <> ".values"], [1])
        assert_close(Nx.dot(x, [1], tensors[format], [1]), expected, 1.0e-3, format)
      end
    end

    test "has its plain tensors and metadata", %{tensors: tensors, metadata: metadata} do
      for {name, type} <- [float16: :f16, bfloat16: :bf16, float64: :f64, int32: :s32],
          do: assert_close(tensors["#{name}"], Nx.iota({2, 3}, type: type))

      assert metadata == %{
               "general.architecture" => "none",
               "words" => ["a", "é"],
               "nested" => [[1, 2], [3]],
               "large" => 2 ** 64 - 1,
               "infinite" => :neg_infinity,
               "flag" => true
             }
    end

    test "is mapped, not read", %{tensors: tensors} do
      {blocks, _steps} = EXLA.Encoding.of(Nx.transpose(tensors["q4_k"]))
      assert Sharing.file_at(Nx.to_pointer(blocks).address) == Path.expand(@sample)
    end
  end

  test "tensors keep their values when the file is overwritten", %{tmp_dir: folder} do
    File.cp!(@sample, path = Path.join(folder, "model.gguf"))
    %{tensors: tensors} = Shared.map_gguf(path)
    before = Nx.to_binary(tensors["q6_k"])
    File.write!(path, "gone")
    assert Nx.to_binary(tensors["q6_k"]) == before
  end

  describe "a split model" do
    defp part(folder, number, tensors, total \\ 2) do
      own = if number == 0, do: %{"general.name" => "whole"}, else: %{}
      split = %{"split.no" => number, "split.count" => 2, "split.tensors.count" => total}

      GGUF.write!(
        "#{folder}/m-1b-0000#{number + 1}-of-00002.gguf",
        Map.merge(split, own),
        tensors
      )
    end

    test "opens whole from any part", %{tmp_dir: folder} do
      for path <- [part(folder, 0, %{"a" => t([1.0])}), part(folder, 1, %{"b" => t([2.0])})] do
        assert %{tensors: tensors, metadata: %{"general.name" => "whole"}} = Shared.map_gguf(path)
        assert_close(tensors, %{"a" => t([1.0]), "b" => t([2.0])})
      end
    end

    test "is refused if a part is missing, renamed or from another model", %{tmp_dir: folder} do
      first = part(folder, 0, %{"a" => t([1.0])}, 3)
      assert_raise ArgumentError, ~r/m-1b-00002-of-00002.gguf/, fn -> Shared.map_gguf(first) end
      part(folder, 1, %{"a" => t([2.0])})

      assert_error(:invalid_segment, ~r/earlier part has the tensor "a"/, fn ->
        Shared.map_gguf(first)
      end)

      part(folder, 1, %{"b" => t([2.0])})
      assert_error(:invalid_segment, ~r/have 2 tensors, of 3/, fn -> Shared.map_gguf(first) end)
      File.rename!(first, renamed = "#{folder}/model.gguf")
      assert_error(:invalid_segment, ~r/one of 2 parts/, fn -> Shared.map_gguf(renamed) end)
    end
  end

  describe "a bad file" do
    setup %{tmp_dir: folder} do
      path = Path.join(folder, "bad.gguf")
      {:ok, open: &fn -> File.rm(path) && File.write!(path, &1) && Shared.map_gguf(path) end}
    end

    test "is known to be cut off, wherever that is", %{open: open} do
      whole = GGUF.encode(%{"words" => ["a", "b"]}, %{"w" => Nx.iota({8}, type: :f32)})

      for length <- [0 | Enum.to_list(4..(byte_size(whole) - 1))],
          do:
            assert_error(
              :invalid_segment,
              ~r/bad.gguf.*cut off/,
              open.(binary_part(whole, 0, length))
            )
    end

    test "gets its cause named", %{open: open} do
      start = &<<"GGUF", 3::32-little, &1::64-little, &2::64-little>>
      key = <<1::64-little, "k">>
      nested = :binary.copy(<<9::32-little, 1::64-little>>, 10_000)

      for {pattern, bytes} <- [
            {~r/Git LFS pointer/, "version https://git-lfs.github.com/spec/v1\noid sha256:00\n"},
            {~r/web page/, "<!doctype html><title>404</title>"},
            {~r/map_safetensors/, <<2::64-little, "{}">>},
            {~r/from before GGUF/, "tjgg\x03\0\0\0"},
            {~r/big-endian/, <<"GGUF", 3::32-big, 0::128>>},
            {~r/version 4 of GGUF/, <<"GGUF", 4::32-little, 0::128>>},
            {~r/claims #{2 ** 60} tensors/, start.(2 ** 60, 0)},
            {~r/claims #{2 ** 62} items/,
             start.(0, 1) <> key <> <<9::32-little, 0::32, 2 ** 62::64-little>>},
            {~r/nest more than/, start.(0, 1) <> key <> <<9::32-little>> <> nested},
            {~r/unknown type 77/, start.(0, 1) <> key <> <<77::32-little, 0::64>>},
            {~r/power of two/, GGUF.encode(%{"general.alignment" => 0}, %{})},
            {~r/"w" twice/, GGUF.encode(%{}, [{"w", t([1.0])}, {"w", t([1.0])}])},
            {~r/not whole blocks/, GGUF.encode(%{}, %{"w" => {2, {2, 16}, <<0::288>>}})},
            {~r/at most \d+ elements/, GGUF.encode(%{}, %{"w" => {0, {2 ** 40, 2 ** 40}, ""}})}
          ],
          do: assert_error(:invalid_segment, pattern, open.(bytes))

      assert_raise ArgumentError,
                   ~r/tensor "w" of .*bad.gguf: its type IQ4_XS is not supported/,
                   open.(GGUF.encode(%{}, %{"w" => {23, {256}, <<0::1088>>}}))
    end
  end

  describe "a model for Bumblebee" do
    folders = String.split(System.get_env("ERL_LIBS", ""), ":", trim: true)

    if Enum.flat_map(folders, &Path.wildcard("#{&1}/bumblebee*/ebin")) == [],
      do: @describetag(skip: "it needs Bumblebee under ERL_LIBS")

    @layers [
      {"attn_norm", "input_layernorm", {64}},
      {"attn_q", "self_attn.q_proj", {64, 64}},
      {"attn_k", "self_attn.k_proj", {32, 64}},
      {"attn_v", "self_attn.v_proj", {32, 64}},
      {"attn_output", "self_attn.o_proj", {64, 64}},
      {"ffn_norm", "post_attention_layernorm", {64}},
      {"ffn_gate", "mlp.gate_proj", {96, 64}},
      {"ffn_up", "mlp.up_proj", {96, 64}},
      {"ffn_down", "mlp.down_proj", {64, 96}}
    ]
    @head_norms [
      {"attn_q_norm", "self_attn.q_norm", {16}},
      {"attn_k_norm", "self_attn.k_norm", {16}}
    ]

    # Gives the tensors under llama.cpp's names and Hugging Face's, with the same values.
    defp weights(architecture) do
      own = if architecture == "qwen3", do: @head_norms, else: []

      block =
        for {ours, theirs, shape} <- @layers ++ own,
            do: {"blk.0." <> ours, "model.layers.0." <> theirs, shape}

      all = [
        {"token_embd", "model.embed_tokens", {40, 64}},
        {"output_norm", "model.norm", {64}} | block
      ]

      for {{ours, theirs, shape}, seed} <- Enum.with_index(all) do
        {drawn, _key} = Nx.Random.normal(Nx.Random.key(seed), 0.0, 0.3, shape: shape)
        round = &EXLA.quantize(%{weight: &1}, :q8_0).weight
        rotated? = architecture == "llama" and ours =~ ~r/attn_[qk]$/

        order =
          for row <- 0..(elem(shape, 0) - 1),
              do:
                if(rotated?,
                  do: div(row, 16) * 16 + rem(row, 2) * 8 + div(rem(row, 16), 2),
                  else: row
                )

        {{ours <> ".weight", round.(Nx.take(drawn, t(order)))},
         {theirs <> ".weight", Nx.backend_copy(round.(drawn), Nx.BinaryBackend)}}
      end
      |> Enum.unzip()
    end

    defp metadata(architecture, more \\ %{}) do
      %{
        "context_length" => 64,
        "embedding_length" => 64,
        "feed_forward_length" => 96,
        "block_count" => 1,
        "attention.head_count" => 4,
        "attention.head_count_kv" => 2,
        "attention.layer_norm_rms_epsilon" => 1.0e-5,
        "rope.freq_base" => 100.0
      }
      |> Map.merge(more)
      |> Map.new(fn {key, value} -> {"#{architecture}.#{key}", value} end)
      |> Map.merge(%{
        "general.architecture" => architecture,
        "tokenizer.ggml.eos_token_id" => 2,
        "tokenizer.ggml.tokens" => ["a", "<|eot_id|>", "b"]
      })
    end

    test "computes what the same weights do from Hugging Face's files", %{tmp_dir: folder} do
      peer = start_peer()
      # Every wavelength but the first is long enough to be stretched.
      llama3 =
        ~s({"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 1.1, "original_max_position_embeddings": 8})

      divisors = [{"rope_freqs.weight", t([1.0 | List.duplicate(8.0, 7)])}]
      linear = %{"rope.scaling.type" => "linear", "rope.scaling.factor" => 4.0}

      for {architecture, scaling, more, extra} <- [
            {"llama", "null", %{}, []},
            {"llama", llama3, %{}, divisors},
            {"qwen3", ~s({"type": "linear", "factor": 4}), linear, []}
          ] do
        {ours, theirs} = weights(architecture)
        File.rm(path = "#{folder}/model.gguf")
        GGUF.write!(path, metadata(architecture, more), extra ++ ours)

        File.write!("#{folder}/config.json", """
        {"architectures": ["#{String.capitalize(architecture)}ForCausalLM"], "vocab_size": 40, "hidden_size": 64,
         "num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16,
         "intermediate_size": 96, "max_position_embeddings": 64, "rms_norm_eps": 1e-5, "rope_theta": 100,
         "tie_word_embeddings": true, "rope_scaling": #{scaling}}
        """)

        assert {error, [2, 1]} =
                 (on peer, folder: folder, path: path, theirs: Map.new(theirs) do
                    Safetensors.write!("#{folder}/model.safetensors", theirs)

                    {:ok, expected} =
                      Bumblebee.load_model({:local, folder}, backend: EXLA.Backend)

                    {:ok, actual} = EXLA.GGUF.load_model(path)
                    inputs = %{"input_ids" => Nx.iota({1, 12})}
                    # Adding zero decodes the weights, so that no activation is rounded.
                    dense = Nx.Defn.Composite.traverse(actual.params, &Nx.add(&1, 0))
                    logits = &Axon.predict(&1, &2, inputs, compiler: EXLA).logits

                    difference =
                      Nx.subtract(
                        logits.(actual.model, dense),
                        logits.(expected.model, expected.params)
                      )

                    {Nx.to_number(Nx.reduce_max(Nx.abs(difference))),
                     actual.generation_config.eos_token_id}
                  end)

        assert error < 1.0e-4, "#{architecture}, #{scaling}"
      end
    end

    @tag skip:
           Enum.flat_map(folders, &Path.wildcard("#{&1}/tokenizers*/ebin")) == [] &&
             "it needs Tokenizers under ERL_LIBS"
    test "the chat guide's script streams, and stops for a client that has gone", %{
      tmp_dir: folder
    } do
      # No token ends an answer, and each is a line, which Bumblebee streams at once.
      about =
        Map.merge(metadata("llama", %{"context_length" => 4096}), %{
          "tokenizer.ggml.eos_token_id" => 40,
          "tokenizer.ggml.tokens" => ["a"]
        })

      path = GGUF.write!("#{folder}/model.gguf", about, elem(weights("llama"), 0))
      words = ["<|endoftext|>" | for(n <- 1..39, do: "word#{n}\n")]
      model = %{type: "WordLevel", vocab: Map.new(Enum.with_index(words)), unk_token: "word1\n"}

      File.write!(
        "#{folder}/tokenizer.json",
        JSON.encode!(%{model: model, pre_tokenizer: %{type: "Whitespace"}})
      )

      output =
        on start_peer(), arguments: [path, folder] do
          System.argv(arguments)
          {:ok, _} = Application.ensure_all_started(:ex_unit)
          ExUnit.CaptureIO.capture_io(fn -> Code.eval_file("examples/chat.exs") end)
        end

      assert output =~ ~r/\A([^\n]*word\d+\n){100,}.*answer ended with :shutdown/s
    end

    test "generates on three nodes from one mapping, and never expands a matrix", %{
      tmp_dir: folder
    } do
      path = GGUF.write!("#{folder}/model.gguf", metadata("llama"), elem(weights("llama"), 0))

      answers =
        for peer <- Sharing.start_peers(3) do
          on peer, path: path do
            {:ok, info} = EXLA.GGUF.load_model(path)

            config =
              Bumblebee.configure(info.generation_config, max_new_tokens: 6, eos_token_id: 39)

            generate = Bumblebee.Text.Generation.build_generate(info.model, info.spec, config)
            inputs = %{"input_ids" => Nx.iota({1, 5}), "seed" => Nx.tensor([0])}
            profile = EXLA.profile(generate, [info.params, inputs], engine: :native)

            {blocks, _} =
              EXLA.Encoding.of(
                info.params.data["decoder.blocks.0.self_attention.query"]["kernel"]
              )

            {Nx.to_flat_list(profile.result.token_ids),
             EXLA.Test.Sharing.file_at(Nx.to_pointer(blocks).address),
             Enum.max(
               for %{name: "dequantize"} = op <- profile.ops, do: div(op.bytes_out, op.calls)
             )}
          end
        end

      # Only the rows of the prompt's embeddings are dequantized.
      assert [{[_, _, _, _, _, _], ^path, 1280}] = Enum.uniq(answers)
    end

    test "is refused if Bumblebee would compute something else", %{tmp_dir: folder} do
      {peer, {tensors, _}} = {start_peer(), weights("llama")}

      for {{pattern, metadata, tensors}, index} <-
            Enum.with_index([
              {~r/architecture is "mamba"/, metadata("mamba"), tensors},
              {~r/no place for \["blk.0.attn_q.bias"\]/, metadata("llama"),
               [{"blk.0.attn_q.bias", t([1.0])} | tensors]},
              {~r/no tensor "blk.1.attn_norm.weight"/, metadata("llama", %{"block_count" => 2}),
               tensors},
              {~r/to be \{32, 64\}, but it is \{96, 64\}/,
               metadata("llama", %{"feed_forward_length" => 32}), tensors},
              {~r/"yarn"/, metadata("llama", %{"rope.scaling.type" => "yarn"}), tensors},
              {~r/size of a head/, metadata("llama", %{"rope.dimension_count" => 8}), tensors},
              {~r/sliding window/, metadata("llama", %{"attention.sliding_window" => 8}), tensors}
            ]) do
        message =
          on peer, path: GGUF.write!("#{folder}/#{index}.gguf", metadata, tensors) do
            try do
              EXLA.GGUF.load_model(path)
            rescue
              error in ArgumentError -> error.message
            end
          end

        assert message =~ pattern and message =~ "#{index}.gguf"
      end
    end
  end
end
