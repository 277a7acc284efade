defmodule Bench.GpuModels.Contest do
  @moduledoc "Checks and times one model with random weights. python/gpu_models.py is PyTorch's side."

  alias Bench.Architectures.{Catalogue, Program}
  alias Bench.{Client, Files, Python, Timing}

  @typedoc "`await/1` adds PyTorch's answer as `peer`, and `compile/2` adds our side as `ours`."
  @type t :: %{
          model: Catalogue.model(),
          folder: Path.t(),
          python: port,
          peer: map | nil,
          ours: %{info: Program.info(), compiled: function, parts: keyword(list)} | nil
        }

  @typedoc "`times` has our seconds and PyTorch's, for each part of the work."
  @type result :: %{
          model: Catalogue.model(),
          peer: map,
          error: number | :nan | :infinity,
          times: [{:call | :start | :token, [float], [float]}]
        }

  @doc "Has a Python process make the weights and compile its model."
  @spec start(Catalogue.model(), Path.t()) :: t
  def start(model, root) do
    folder = Path.join(root, model.name)
    inputs = Map.new(model.inputs, fn {name, shape} -> {name, Tuple.to_list(shape)} end)
    described = Map.merge(model, %{inputs: inputs, learning_rate: Program.learning_rate()})
    python = Python.start(["gpu_models"])
    Python.tell(python, ["prepare", described, folder])
    %{model: model, folder: folder, python: python, peer: nil, ours: nil}
  end

  @spec await(t) :: t
  def await(contest), do: %{contest | peer: Python.await(contest.python, "prepare")}

  @doc "Loads the weights and compiles our program. Any process may call it."
  @spec compile(t, keyword) :: t
  def compile(%{model: model, peer: peer} = contest, options) do
    info = load(model, contest.folder, model.type)
    to_device = &Nx.backend_copy(&1, {EXLA.Backend, client: options[:client]})

    inputs =
      Map.new(Program.input_templates(model), fn {name, template} ->
        {name, Nx.as_type(Files.read(peer["inputs"][name]), template.type)}
      end)

    {fun, arguments} = Program.build(model, info, inputs, &EXLA.jit_apply(&1, &2, options))
    # Like Bumblebee's servings, this compiles ahead, so that a call need not look its program up.
    compiled = EXLA.compile(fun, Enum.map(arguments, &Nx.to_template/1), options)
    arguments = Enum.map(arguments, to_device)

    parts =
      if model.task == :generate,
        do: [
          start: List.update_at(arguments, 1, &to_device.(blank(&1, inputs))),
          whole: arguments
        ],
        else: [whole: arguments]

    wait(apply(compiled, arguments))
    %{contest | ours: %{info: info, compiled: compiled, parts: parts}}
  end

  @spec run(t) :: result
  def run(%{model: model, ours: %{info: info, compiled: compiled, parts: parts}} = contest) do
    error = error(contest, info, apply(compiled, parts[:whole]))
    if parts[:start], do: ran_no_round!(apply(compiled, parts[:start]))
    ours = fn arguments -> Timing.local(fn -> wait(apply(compiled, arguments)) end) end
    theirs = fn part -> &Python.ask(contest.python, ["time", part, &1]) end

    contenders =
      Enum.flat_map(parts, fn {part, given} -> [{part, ours.(given)}, {part, theirs.(part)}] end)

    times = Keyword.values(Timing.measure(contenders, rounds: 7))
    %{model: model, peer: contest.peer, error: error, times: split(model, times)}
  end

  @spec stop(t) :: term
  def stop(contest), do: Python.stop(contest.python)

  # Bumblebee does not read every key under the name that transformers now saves it by.
  defp load(model, folder, type) do
    File.write!("#{folder}/config.json", JSON.encode!(model.config))
    Client.load_model(folder, type)
  end

  # Bumblebee takes an input of zeros for a batch's padding, and runs no round of its loop for it. So
  # one program, with no hook in its loop, gives both the time before the loop and that of a token.
  defp blank(arguments, inputs) do
    for {name, input} <- inputs,
        name != "attention_mask",
        into: arguments,
        do: {name, Nx.multiply(input, 0)}
  end

  defp ran_no_round!(%{length: length}) do
    hd(Nx.to_list(length)) <= 0 ||
      raise "Bumblebee generated tokens for an input of zeros, so a token cannot be timed"
  end

  defp split(_model, [ours, theirs]), do: [{:call, ours, theirs}]

  defp split(model, [our_start, their_start, our_whole, their_whole]) do
    # A decoder's first token comes from its prompt.
    rounds = if model.config[:decoder_start_token_id], do: model.tokens, else: model.tokens - 1
    token = fn whole, start -> Enum.map(whole, &((&1 - Timing.median(start)) / rounds)) end

    [
      {:start, our_start, their_start},
      {:token, token.(our_whole, our_start), token.(their_whole, their_start)}
    ]
  end

  defp wait(results) do
    [result | _] = Nx.Defn.Composite.flatten_list([results])
    EXLA.DeviceBuffer.read(result.data.buffer, count: 0)
  end

  defp error(%{model: %{task: :generate, tokens: count}} = contest, _info, result) do
    [^count] = Nx.to_list(result.length)
    Python.ask(contest.python, ["regret", Nx.to_flat_list(result.token_ids)])
  end

  defp error(%{model: %{task: :train}} = contest, info, result) do
    changes = load(contest.model, "#{contest.folder}/changes", :f32).params.data

    # An atom, such as `:nan`, is greater than any number.
    Enum.max(
      for {layer, weights} <- changes, {name, change} <- weights do
        later = on_host(result.model_state.data[layer][name])
        distance(Nx.subtract(later, on_host(info.params.data[layer][name])), change)
      end
    )
  end

  defp error(contest, _info, result),
    do: distance(on_host(result), Files.read(contest.peer["expected"]))

  defp on_host(x), do: x |> Nx.backend_copy({EXLA.Backend, client: :host}) |> Nx.as_type(:f32)

  defp distance(actual, expected) do
    true = Nx.shape(actual) == Nx.shape(expected)
    squares = &Nx.sum(Nx.multiply(&1, &1))
    Nx.to_number(Nx.sqrt(Nx.divide(squares.(Nx.subtract(actual, expected)), squares.(expected))))
  end
end
