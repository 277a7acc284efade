defmodule EXLA.Quantization do
  @moduledoc false
  # `EXLA.quantize/3`: which tensors of a container become blocks, and along which axis.

  require Logger

  alias EXLA.{Arguments, Client, Encoding, Leaves, Native, NIF, Ops, Tensors, Ties}
  alias EXLA.Backend.Eager
  alias Nx.Tensor

  @block_sizes [q8_0: 32, q4_0: 32, q4_k: 256, q6_k: 256]
  @formats Keyword.keys(@block_sizes)
  @types [f: 32, f: 16, bf: 16]

  @type format :: :q8_0 | :q4_0 | :q4_k | :q6_k

  @spec quantize(term, format, keyword) :: term
  def quantize(container, format, options) do
    format in @formats || Arguments.expected!("a format among #{inspect(@formats)}", format)
    by_path = Arguments.options!(options, [:by_path])[:by_path] || fn _, _ -> :default end

    is_function(by_path, 2) ||
      Arguments.expected!(":by_path to be a function of arity 2", by_path)

    leaves = container |> traverse([], &{nil, [&1 | &2]}) |> elem(1) |> Enum.reverse()
    tables = for leaf <- leaves, embedding?(leaf.path), do: leaf.template.shape
    choices = Enum.map(leaves, &by_path.(&1.path, &1.template))
    plans = Enum.zip_with(leaves, choices, &plan(&1, &2, format, tables))
    warn_if_mostly_dense(Enum.zip([leaves, choices, plans]), format)
    ties = Ties.find(Enum.zip_with(leaves, plans, &(&2 && &1.tensor)))

    done =
      for {{leaf, plan, tie}, index} <- Enum.with_index(Enum.zip([leaves, plans, ties])),
          reduce: %{} do
        done ->
          Map.put(done, index, {plan, from_tie(leaf, plan, tie, done) || convert(leaf, plan)})
      end

    container |> traverse(0, fn _leaf, index -> {elem(done[index], 1), index + 1} end) |> elem(0)
  end

  defp warn_if_mostly_dense(planned, format) do
    sizes = for {%{template: x}, :default, plan} <- planned, matrix?(x), do: {Nx.size(x), plan}

    {total, dense} =
      {Enum.sum(for {n, _} <- sizes, do: n), Enum.sum(for {n, nil} <- sizes, do: n)}

    if 2 * dense > total do
      Logger.warning(
        "EXLA.quantize/3 left #{div(100 * dense, total)}% of the weights dense, since their rows do not " <>
          "divide into #{inspect(format)}'s blocks of #{@block_sizes[format]}. :q4_0 and :q8_0 need blocks of 32"
      )
    end
  end

  defp traverse(container, acc, fun) do
    Leaves.traverse(container, acc, fun)
  rescue
    error in Protocol.UndefinedError ->
      Arguments.expected!("a container of tensors, such as a model's :params", error.value)
  end

  # Gives `{format, axis}`, or `nil` to leave the tensor.
  defp plan(_leaf, :keep, _format, _tables), do: nil

  defp plan(%{template: template} = leaf, :default, format, tables) do
    axis = axis(leaf, tables)

    if matrix?(template) and rem(elem(template.shape, axis), @block_sizes[format]) == 0,
      do: {format, axis}
  end

  defp plan(leaf, chosen, _format, tables) when chosen in @formats,
    do: {chosen, axis(leaf, tables)}

  defp plan(_leaf, {chosen, axis: axis}, _format, _tables)
       when chosen in @formats and axis in 0..1, do: {chosen, axis}

  defp plan(leaf, other, _format, _tables) do
    Arguments.expected!(
      ":by_path to give :default, :keep, a format or {format, axis: 0 | 1} for #{inspect(leaf.path)}",
      other
    )
  end

  # Some models keep a bias or a norm's scale as one row.
  defp matrix?(%Tensor{shape: {rows, columns}, type: type, vectorized_axes: []}),
    do: type in @types and rows > 1 and columns > 1

  defp matrix?(_other), do: false

  # Axon's kernels are `{inputs, outputs}`. PyTorch's weights are the other way round, and so are
  # embeddings, and the output layers that are made like them.
  defp axis(%{path: path, template: %{shape: shape}}, tables) do
    like_table? = shape in tables and not match?({side, side}, shape)
    pytorch? = path != [] and String.ends_with?(name(List.last(path)), "weight")
    if embedding?(path) or like_table? or pytorch?, do: 1, else: 0
  end

  defp embedding?(path),
    do: Enum.any?(path, &(name(&1) =~ ~r/embed(ding)?s?(_\d+)?($|\.weight$|_tokens)/))

  defp name(key) when is_binary(key) or is_atom(key), do: to_string(key)
  defp name(_key), do: ""

  defp from_tie(%{template: template}, {format, axis}, {earlier, how}, done) do
    case {how, done[earlier]} do
      # Reshaping gives it a buffer of its own, to deallocate.
      {:equal, {{^format, ^axis}, tensor}} ->
        Eager.run(template, Ops.translate(:reshape, template, [tensor]))

      {:transposed, {{^format, other}, tensor}} when other != axis ->
        Eager.run(template, Ops.translate(:transpose, template, [tensor, [1, 0]]))

      _ ->
        nil
    end
  end

  defp from_tie(_leaf, _plan, _tie, _done), do: nil

  defp convert(leaf, nil), do: leaf.load.()

  defp convert(leaf, {format, axis}) do
    result = to_blocks(leaf, leaf.load.(), format, axis)
    # What was loaded for this must be gone before the next one is.
    if leaf.tensor == nil or not is_struct(leaf.tensor.data, EXLA.Backend),
      do: :erlang.garbage_collect()

    result
  end

  defp to_blocks(leaf, tensor, format, axis) do
    if Encoding.format(tensor) == format do
      tensor
    else
      {operand, host} = {Tensors.operand(tensor), Client.place(:host, nil)}

      Tensors.from_native(
        leaf.template,
        Native.call!(&NIF.buffer_quantize(&1, operand, format, axis, host))
      )
    end
  rescue
    error in ArgumentError ->
      where = if leaf.path == [], do: "the tensor", else: "the tensor at #{inspect(leaf.path)}"
      reraise ArgumentError, "cannot quantize #{where}: #{error.message}", __STACKTRACE__
  end
end
