defmodule EXLA.Group.Call do
  @moduledoc false
  # One collective, on a container of values or of expressions. Our compiler makes it an op of the
  # program, and any other a callback.

  alias EXLA.{Arguments, Client, Native, NIF, Remote, Tensors, Waiting}
  alias EXLA.Defn.Effect
  alias Nx.Defn.{Composite, Expr}

  @collect_from 2 * 1024 * 1024

  @enforce_keys [:name, :rank, :size, :operation, :timeout]
  defstruct [form: 0] ++ @enforce_keys

  @type operation :: {:all_reduce, atom} | {:broadcast, non_neg_integer} | :all_gather | :barrier
  @type t :: %__MODULE__{
          name: String.t(),
          rank: non_neg_integer,
          size: pos_integer,
          operation: operation,
          timeout: timeout,
          form: non_neg_integer
        }

  @doc "A barrier sends nothing, and returns the container as it is."
  @spec run(t, Nx.Container.t()) :: Nx.Container.t()
  def run(%__MODULE__{operation: operation} = call, container) do
    form = form(container)
    call = if operation == :barrier, do: call, else: %{call | form: :erlang.phash2(form, 2 ** 32)}
    tensors = Enum.map(Composite.flatten_list([container]), &Nx.to_tensor/1)
    sent = Enum.map(tensors, &to_send(&1, operation))
    traced? = Enum.any?(sent, &is_struct(&1.data, Expr))

    received =
      cond do
        traced? -> trace(sent, call)
        options = operation != :barrier && common_gpu(sent) -> on_gpu(sent, call, options)
        true -> exchange(sent, call)
      end

    results = Enum.zip_with(received, tensors, &from_received(&1, &2, operation))

    {container, []} =
      Composite.traverse(container, results, fn _, [result | rest] -> {result, rest} end)

    container
  end

  # The keys and the nesting, which the ranks compare by their hash.
  defp form(leaf) when is_struct(leaf, Nx.Tensor) or is_struct(leaf, Complex) or is_number(leaf),
    do: :tensor

  defp form(map) when is_map(map) and not is_struct(map),
    do: Map.new(map, fn {key, value} -> {key, form(value)} end)

  defp form(container) do
    Nx.Container.impl_for(container) || Arguments.expected!("a container of tensors", container)
    Nx.Container.reduce(container, [], &[form(&1) | &2])
  end

  defp to_send(%{vectorized_axes: [_ | _]} = tensor, operation),
    do: to_send(Nx.devectorize(tensor, keep_names: false), operation)

  defp to_send(%{type: {kind, _} = type} = tensor, {:all_reduce, :mean}) when kind in [:s, :u],
    do: Nx.as_type(tensor, Nx.Type.to_floating(type))

  # Elements of under a byte cannot be added or stacked as they lie.
  defp to_send(%{type: {kind, bits}} = tensor, _operation) when bits < 8,
    do: Nx.as_type(tensor, {kind, 8})

  defp to_send(tensor, _operation), do: tensor

  defp from_received(result, %{type: {_, bits} = type} = tensor, operation) do
    packed? = bits < 8 and operation != {:all_reduce, :mean}
    revectorize(if(packed?, do: Nx.as_type(result, type), else: result), tensor, operation)
  end

  defp revectorize(result, %{vectorized_axes: []}, _operation), do: result

  defp revectorize(result, %{vectorized_axes: axes, names: names}, :all_gather) do
    [ranks | others] = Nx.axes(result)
    moved = Nx.transpose(result, axes: List.insert_at(others, length(axes), ranks))
    moved |> Nx.vectorize(axes) |> Nx.rename([nil | names])
  end

  defp revectorize(result, %{vectorized_axes: axes, names: names}, _operation),
    do: result |> Nx.vectorize(axes) |> Nx.rename(names)

  defp template(tensor, %{operation: :all_gather, size: size}) do
    shape = Tuple.insert_at(tensor.shape, 0, size)
    %{Tensors.template(tensor) | shape: shape, names: [nil | tensor.names]}
  end

  defp template(tensor, _call), do: Tensors.template(tensor)

  defp trace(tensors, call) do
    %{name: name, rank: rank, size: size, operation: operation, form: form} = call
    effect = %Effect{kind: {:collective, operation, rank, size, form, limit(call)}}
    name = name |> Nx.from_binary(:u8, backend: Nx.BinaryBackend) |> Expr.tensor()
    inputs = tensors |> Enum.map(&Expr.tensor/1) |> List.to_tuple()

    tensors
    |> Enum.map(&template(&1, call))
    |> List.to_tuple()
    |> Nx.runtime_call({inputs, name}, [effect: effect, call: call], &__MODULE__.callback/2)
    |> Tuple.to_list()
  end

  # Tensors of other backends and nodes follow, as they do in any op.
  defp common_gpu(tensors) do
    places =
      for %{data: %EXLA.Backend{buffer: x}} <- tensors,
          node(x.ref) == node(),
          do: Map.take(x, [:client_name, :device_id])

    with [%{client_name: client, device_id: device_id}] <- Enum.uniq(places),
         %{platform: :cuda} <- Client.fetch!(client),
         do: [client: client, device_id: device_id],
         else: (_ -> nil)
  end

  # Only a program can reduce on a GPU.
  defp on_gpu(tensors, call, options) do
    program = &List.to_tuple(trace(Tuple.to_list(&1), call))
    Tuple.to_list(EXLA.Backend.Jit.run(program, tensors, options))
  end

  @spec callback(tuple, keyword) :: tuple
  def callback({tensors, _name}, effect: _, call: call),
    do: tensors |> Tuple.to_list() |> exchange(call) |> List.to_tuple()

  defp exchange(tensors, %{operation: :barrier} = call) do
    [] = native([], call)
    tensors
  end

  defp exchange(tensors, call) do
    # Fresh pages cost as much as the exchange itself. If the last call's results are dead, this lets
    # their memory be reused. The scheduler frees it once this process has yielded.
    if Enum.reduce(tensors, 0, &(Nx.byte_size(&1) + &2)) >= @collect_from do
      :erlang.garbage_collect(self(), type: :minor)
      :erlang.yield()
    end

    operands = fn -> Enum.map(tensors, &Tensors.operand/1) end
    results = native(Remote.within(Waiting.deadline(call.timeout), operands), call)
    Enum.zip_with(tensors, results, &Tensors.from_native(template(&1, call), &2))
  end

  # A failed call is never made again here, since the other ranks may have finished theirs.
  defp native(operands, call) do
    {request, host} = {{call.operation, call.form, operands}, Client.place(:host, nil)}
    rank_key = {call.name, call.rank}
    Native.unwrap!(Native.await(&NIF.group_call(&1, rank_key, request, host, limit(call))))
  end

  defp limit(%{timeout: timeout}), do: if(timeout != :infinity, do: timeout)
end
