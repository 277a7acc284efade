defmodule Bench.Models.Ours do
  @moduledoc """
  A model as a user of Bumblebee or Axon runs it, on a node of its own.

  One process holds the weights and makes every call. python/model_peers.py is the peers' side.
  """

  alias Bench.{Files, Options, Timing}
  alias Bumblebee.Text.{Generation, GenerationConfig}

  @generators ~w(decoder translator transcriber)
  @layers ~w(conv_0 conv_1 dense_0 dense_1)

  @spec start() :: :ok
  def start do
    {:ok, _} = Application.ensure_all_started(:bumblebee)
    Nx.global_default_backend({EXLA.Backend, client: :host})
    Application.put_env(:exla, :default_client, :host)
    {:ok, _} = Agent.start(fn -> %{} end, name: __MODULE__)
    :ok
  end

  @doc "Opens the client, which any node that has used a tensor has done."
  @spec idle() :: number
  def idle, do: Nx.to_number(Nx.add(1, 1))

  @doc "Loads the weights, or opens those that another node has published under `handle`."
  @spec load(map, EXLA.Shared.t() | nil) :: :ok
  def load(model, handle \\ nil) do
    with_state(fn _ ->
      inputs = Enum.map(model["inputs"], &Files.read/1)
      info = if handle, do: open(model, handle), else: read(model, inputs)
      {:ok, %{model: model, inputs: inputs, info: info}}
    end)

    EXLA.Native.collect_garbage()
    :ok
  end

  @spec publish() :: EXLA.Shared.t()
  def publish, do: with_state(&{EXLA.Shared.publish(&1.info.params), &1})

  @doc "Gets from the loaded weights to the first result, and writes the outputs to files."
  @spec first(atom, Path.t()) :: map
  def first(engine, prefix) do
    with_state(fn %{model: %{"kind" => kind}} = state ->
      started = now()

      {{run, result}, compilations} =
        Timing.compilations(fn ->
          run = build(kind, state, Options.jit(engine))
          {run, run.()}
        end)

      ready = if kind in @generators, do: hd(result.steps).at, else: now()
      outputs = Files.write(outputs(kind, result, state), prefix)

      {%{"seconds" => ready - started, "outputs" => outputs, "compilations" => compilations},
       Map.put(state, :run, run)}
    end)
  end

  @doc "The seconds for one call or, for a generation, for the prompt and for each later token."
  @spec time(pos_integer) :: float | [float]
  def time(count) do
    with_state(fn
      %{model: %{"kind" => kind}} = state when kind in @generators ->
        started = now()
        %{steps: [first | later]} = state.run.()
        times = [first.at - started, (now() - first.at) / length(later)]
        # The peers too free the logits that they kept.
        :erlang.garbage_collect()
        {times, state}

      state ->
        {Timing.time(state.run, count), state}
    end)
  end

  @doc """
  The seconds and the growth in resident bytes for an answer of `count` tokens, when `allowed` are.
  The first `padding` places of the prompt are masked.
  """
  @spec short_answer(pos_integer, pos_integer, non_neg_integer) :: [number]
  def short_answer(count, allowed, padding) do
    with_state(fn %{info: info, inputs: [prompt]} = state ->
      last = info.spec.vocab_size - 1
      forced = [{Nx.axis_size(prompt, 1) + count - 1, last}]
      options = [max_new_tokens: allowed, eos_token_id: last, forced_token_ids: forced]
      config = Bumblebee.configure(GenerationConfig, options)
      mask = Nx.greater_equal(Nx.iota(prompt.shape), padding)
      inputs = %{"input_ids" => prompt, "attention_mask" => mask, "seed" => Nx.tensor([0])}

      build = fn -> EXLA.jit(Generation.build_generate(info.model, info.spec, config)) end
      generate = Map.get_lazy(state, {:generate, allowed}, build)
      EXLA.Native.collect_garbage()
      Timing.reset_peak("self")
      {before, started} = {Timing.resident("self", "VmRSS"), now()}
      [^count] = Nx.to_flat_list(generate.(info.params, inputs).length)
      figures = [now() - started, Timing.resident("self", "VmHWM") - before]
      {figures, Map.put(state, {:generate, allowed}, generate)}
    end)
  end

  @doc "The bytes of this node's private memory that the BEAM does not account for."
  @spec native_memory() :: integer
  def native_memory, do: Timing.resident("self", "RssAnon") - :erlang.memory(:total)

  @doc "The most of `native_memory/0` at any token of a generation."
  @spec native_memory_while_generating() :: integer
  def native_memory_while_generating do
    EXLA.Native.collect_garbage()
    :persistent_term.put({__MODULE__, :watch?}, true)
    with_state(&{&1.run.().steps |> Enum.map(fn step -> step.memory end) |> Enum.max(), &1})
  end

  defp with_state(fun), do: Agent.get_and_update(__MODULE__, fun, :infinity)
  defp now, do: System.monotonic_time(:nanosecond) / 1.0e9

  defp read(%{"kind" => "training"}, [images, _labels | weights]) do
    model =
      Axon.input("images", shape: Nx.shape(images))
      |> Axon.conv(32, kernel_size: 3, padding: :same, activation: :relu)
      |> Axon.max_pool(kernel_size: 2)
      |> Axon.conv(64, kernel_size: 3, padding: :same, activation: :relu)
      |> Axon.max_pool(kernel_size: 2)
      |> Axon.flatten()
      |> Axon.dense(128, activation: :relu)
      |> Axon.dense(10, activation: :softmax)

    layers =
      for {name, [kernel, bias]} <- Enum.zip(@layers, Enum.chunk_every(weights, 2)),
          into: %{},
          do: {name, %{"kernel" => kernel, "bias" => bias}}

    %{model: model, params: Axon.ModelState.new(layers)}
  end

  defp read(%{"type" => "int8"} = model, inputs) do
    info = read(%{model | "type" => "f32"}, inputs)
    {quantized, params} = Axon.Quantization.quantize(info.model, info.params)
    %{info | model: quantized, params: params}
  end

  defp read(%{"format" => _, "gguf" => path}, _inputs), do: elem(EXLA.GGUF.load_model(path), 1)

  defp read(%{"quantize" => format} = model, inputs) do
    info = read(Map.delete(model, "quantize"), inputs)
    %{info | params: EXLA.quantize(info.params, String.to_atom(format))}
  end

  # The file is in bf16. Mapped, a model in f32 would read half of the bytes that the peers do.
  defp read(model, _inputs) do
    mapped =
      if model["type"] == "bf16",
        do: [safetensors_reader: &EXLA.Shared.map_safetensors/1],
        else: []

    {:ok, info} = Bumblebee.load_model({:local, model["folder"]}, type(model) ++ mapped)
    info
  end

  defp open(model, handle) do
    {:ok, spec} = Bumblebee.load_spec({:local, model["folder"]})

    %{
      spec: spec,
      model: Bumblebee.build_model(spec, type(model)),
      params: EXLA.Shared.open(handle)
    }
  end

  defp type(%{"type" => type}), do: [type: String.to_atom(type)]
  defp type(_model), do: []

  defp build("encoder", %{inputs: [ids, mask], info: info}, options),
    do: predict(info, %{"input_ids" => ids, "attention_mask" => mask}, :hidden_state, options)

  defp build("classifier", %{inputs: [image], info: info}, options),
    do: predict(info, %{"pixel_values" => image}, :logits, options)

  defp build("training", %{inputs: [images, labels | _], info: info}, options) do
    optimizer = Polaris.Optimizers.sgd(learning_rate: 0.01)
    {init, step} = Axon.Loop.train_step(info.model, :categorical_cross_entropy, optimizer)
    state = EXLA.jit_apply(init, [{images, labels}, info.params], options)
    step = EXLA.jit(step, options)
    fn -> tap(step.({images, labels}, state), &Nx.to_number(&1.loss)) end
  end

  defp build(kind, %{model: model, inputs: [prompt], info: info}, options) do
    # No model ends a text with the last of its tokens, so every generation has the full length.
    config =
      Bumblebee.configure(GenerationConfig,
        max_new_tokens: model["tokens"],
        decoder_start_token_id: model["start"],
        eos_token_id: info.spec.vocab_size - 1
      )

    owner = self()

    generate =
      info.model
      |> Generation.build_generate(info.spec, config, logits_processors: [&stream_logits/2])
      |> EXLA.jit([hooks: %{logits: &send(owner, {:step, step(&1)})}] ++ options)

    name = if kind == "transcriber", do: "input_features", else: "input_ids"
    inputs = %{name => prompt, "seed" => Nx.broadcast(0, {Nx.axis_size(prompt, 0)})}

    fn ->
      %{token_ids: tokens} = generate.(info.params, inputs)
      %{tokens: tokens[-1], steps: for(_ <- 1..model["tokens"], do: receive_step())}
    end
  end

  # Bumblebee's servings pick one output inside the compiled function in the same way.
  defp predict(info, inputs, output, options) do
    {_init, predict} = Axon.build(info.model)
    compiled = EXLA.jit(&Map.fetch!(predict.(&1, &2), output), options)
    fn -> tap(compiled.(info.params, inputs), &Nx.to_binary/1) end
  end

  # This gives both the time of each token and the numbers to check, from the program that is timed.
  defp stream_logits(logits, _context) do
    logits
    |> Nx.devectorize(keep_names: false)
    |> Nx.Defn.Kernel.hook(:logits)
    |> Nx.vectorize(logits.vectorized_axes)
  end

  defp step(logits) do
    memory = if :persistent_term.get({__MODULE__, :watch?}, false), do: native_memory()
    step = %{at: now(), logits: Nx.backend_transfer(logits[-1..-1//1]), memory: memory}
    # As for the peers, one copy of them is kept.
    Nx.backend_deallocate(logits)
    step
  end

  defp receive_step do
    receive do
      {:step, step} -> step
    after
      5000 -> raise "the generation ended early"
    end
  end

  defp outputs("training", result, %{inputs: [_images, _labels | before]}) do
    updated = for name <- @layers, key <- ~w(kernel bias), do: result.model_state.data[name][key]
    Enum.zip_with(updated, before, &Nx.subtract/2)
  end

  defp outputs(kind, result, _state) when kind in @generators,
    do: [Nx.concatenate(Enum.map(result.steps, & &1.logits)), Nx.flatten(result.tokens)]

  defp outputs(_kind, result, _state), do: [result]
end
