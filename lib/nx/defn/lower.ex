defmodule EXLA.Defn.Lower do
  @moduledoc false
  # Turns an Nx expression into a flat graph. Each node becomes a value's id, or a list of them if it
  # is a tuple. The NIF decides which branch a node belongs to.

  alias EXLA.Defn.{Callbacks, Effect, FactorCopies, GradientLoop, NxCheck}
  alias EXLA.Defn.{Options, Scope, Signature, Trace}
  alias EXLA.Graph.Nodes
  alias EXLA.{CustomCall, Native, NIF, Op, Ops, Tensors}
  alias Nx.Defn.{Composite, Expr}
  alias Nx.Tensor

  @type result :: %{
          source: reference,
          digest: binary,
          used: [non_neg_integer],
          output: term,
          callbacks: [Callbacks.t()]
        }

  # `roots` has the program's parameters by node id, and `arguments` those of the current function.
  # Most programs can be lowered in one pass, with no `substitutes`. One that turns out to have
  # several `effects`, or `copies?` of factorizations, is lowered again, looking ahead in each scope.
  # One that is given hooks, as a streaming generation is, looks ahead from the start.
  defstruct [
    :options,
    :roots,
    :arguments,
    nodes: %Nodes{},
    memo: %{},
    used: %{},
    callbacks: [],
    substitutes: nil,
    effects: 0,
    copies?: false,
    loops?: false,
    gradient?: false,
    linear_algebra?: false
  ]

  @spec lower(Trace.t(), Options.t()) :: result
  def lower(%Trace{result: result, parameters: parameters}, options) do
    # A program may be exported for a target that this machine does not have.
    options = update_in(options.client.platform, &(options.target || &1))
    {ids, state} = parameters(parameters, %__MODULE__{options: options})
    state = %{state | roots: parameters |> Enum.map(& &1.data.id) |> Enum.zip(ids) |> Map.new()}

    first = if options.hooks == %{}, do: state, else: %{state | substitutes: %{}}

    {results, state} =
      with {_, %{substitutes: nil, effects: effects, copies?: copies?}}
           when effects > 1 or copies? <-
             tap(function(result, ids, first), &check_nx!/1) do
        function(result, ids, %{state | substitutes: %{}})
      end

    leaves = Composite.flatten_list([result])
    {used, lower_options} = Signature.choose(parameters, state.used, leaves, options)

    # Nx's own linear algebra is made of products, which an accelerator must not round.
    precision = if state.linear_algebra?, do: :highest, else: options.precision

    %{
      source:
        Nodes.lower(
          state.nodes,
          {used, results},
          [
            target: options.client.platform,
            precision: precision,
            indices: options.indices,
            xla_options: options.xla_options,
            without_rules: options.without_rules
          ] ++
            lower_options
        ),
      digest: digest({state.nodes, results, precision, lower_options}),
      used: used,
      output: Composite.traverse(result, &Tensors.template/1),
      callbacks: Enum.reverse(state.callbacks)
    }
  end

  defp digest(term), do: Native.unwrap!(NIF.digest(:erlang.term_to_iovec(term)))

  defp check_nx!({_results, state}), do: if(state.loops?, do: NxCheck.verify!(state.gradient?))

  defp parameters(container, state) do
    container
    |> List.wrap()
    |> Composite.flatten_list()
    |> Enum.map_reduce(state, &add(&2, {:parameter, Tensors.native_type(&1)}, []))
  end

  # A loop's body, a reducer or a block sees its own arguments, and nothing else but the roots.
  defp function(result, arguments, outer) do
    state = %{outer | memo: %{}, arguments: List.to_tuple(arguments)}

    substitutes = outer.substitutes && FactorCopies.substitutes(result, outer.options.client)
    effects = if substitutes, do: Scope.effects(result, substitutes), else: []
    {_, state} = values(effects, %{state | substitutes: substitutes})
    {results, state} = values(Composite.flatten_list([result]), state)

    {results,
     %{state | memo: outer.memo, arguments: outer.arguments, substitutes: outer.substitutes}}
  end

  defp region(arguments, result, state) do
    {ids, state} = parameters(arguments, state)
    {results, state} = function(result, ids, state)
    {{ids, results}, state}
  end

  defp values(tensors, state), do: Enum.map_reduce(tensors, state, &value/2)

  defp flat_values(container, state), do: values(Composite.flatten_list([container]), state)

  defp value(index, %{memo: memo} = state) when is_integer(index) and is_map_key(memo, index),
    do: {memo[index], state}

  defp value(index, state) when is_integer(index) do
    constant = {:constant, {{:s, 64}, {}}, Tensors.encode(Tensors.operand(index), {:s, 64})}
    {id, state} = add(state, constant, [])
    {id, %{state | memo: Map.put(state.memo, index, id)}}
  end

  defp value(%Tensor{data: %Expr{id: id, op: op, args: args}} = tensor, state) do
    case state do
      %{memo: %{^id => found}} ->
        {found, state}

      %{roots: %{^id => root}} ->
        {root, %{state | used: Map.put(state.used, root, true)}}

      %{substitutes: %{^id => {block, index}}} ->
        {results, state} = value(block, state)
        {Enum.at(List.wrap(results), index), state}

      %{} ->
        state = if FactorCopies.marked?(tensor), do: %{state | copies?: true}, else: state
        {result, state} = lower(op, args, tensor, state)
        {result, %{state | memo: Map.put(state.memo, id, result)}}
    end
  end

  defp value(other, state), do: value(Expr.tensor(other), state)

  defp lower(:parameter, [position], _out, state) do
    id = elem(state.arguments, position)
    {id, %{state | used: Map.put(state.used, id, true)}}
  end

  defp lower(:constant, [number], out, state) do
    add(state, {:constant, Tensors.native_type(out), Tensors.encode(number, out.type)}, [])
  end

  defp lower(:tensor, [tensor], _out, state),
    do: add(state, {:constant, Tensors.native_type(tensor), Tensors.to_bytes(tensor)}, [])

  defp lower(:metadata, [inner, _metadata], out, state) do
    state = %{state | gradient?: state.gradient? or NxCheck.gradient?(out)}
    inner |> flat_values(state) |> shaped_like(out)
  end

  defp lower(:elem, [tuple, index], _out, state) do
    {ids, state} = value(tuple, state)
    {Enum.at(ids, index), state}
  end

  defp lower(:cond, [clauses, last], out, state),
    do: clauses |> branches(last, state) |> shaped_like(out)

  defp lower(:while, [initial, arguments, condition, body] = loop, out, state) do
    {ids, state} = flat_values(initial, %{state | loops?: true})

    if GradientLoop.forward?(loop) do
      GradientLoop.lower(loop, ids, state, &function/3)
    else
      GradientLoop.check_types!(loop)
      {condition, state} = region(arguments, condition, state)
      {body, state} = region(arguments, body, state)
      add(state, {:while, condition, body}, ids, length(ids))
    end
    |> shaped_like(out)
  end

  defp lower(:reduce, [tensor, initial, options, fun], out, state) do
    {:reduce, _, axes, keep?} = Op.new(:sum, [Tensors.typespec(tensor).shape], options)
    fold(&{:fold, axes, keep?, &1}, [tensor, initial], fun, out, state)
  end

  defp lower(:window_reduce, [tensor, initial, dimensions, options, fun], out, state) do
    window =
      Op.window(Tensors.typespec(tensor).shape, [{:window_dimensions, dimensions} | options])

    fold(&{:window_fold, window, &1}, [tensor, initial], fun, out, state)
  end

  defp lower(:block, [block, arguments, default, _fun], out, state) do
    {ids, state} = values(Enum.take_while(arguments, &(not is_list(&1))), state)
    block |> block(arguments, ids, default, state) |> shaped_like(out)
  end

  # Nx 0.13 calls it `:hook`, and may observe other tensors than the ones that it passes on.
  defp lower(op, [passed, callback, _template, _ref], out, state) when op in [:io_call, :hook] do
    case callback do
      {:token_hook, observed, callback} -> observe(callback, observed, [passed], state)
      callback -> observe(callback, passed, [], state)
    end
    |> shaped_like(out)
  end

  # Nx 0.12 collects hooks in a token, which it attaches to other tensors. Each hook passes on a
  # flag, and those tensors go through a branch on it. That keeps the hook, in the scope that uses them.
  defp lower(:token, [%{hooks: hooks}], _out, state) do
    hooks
    |> Enum.reverse()
    |> Enum.filter(&(&1.callback || state.options.hooks[&1.name]))
    |> Enum.flat_map_reduce(
      state,
      &observe({:named, &1.name, &1.callback}, &1.expr, [tensor(1)], &2)
    )
  end

  defp lower(:attach_token, [token, tensor], _out, state) do
    {flags, state} = value(token, state)

    Enum.reduce(flags, value(tensor, state), fn flag, {id, state} ->
      add(state, {:if, {[], [id]}, {[], [id]}}, [flag])
    end)
  end

  defp lower(
         :runtime_call,
         [{tensors, name}, _, output, [{:effect, %Effect{} = effect} | _]],
         out,
         state
       ) do
    {ids, state} = flat_values({name, tensors}, state)
    effect.kind |> effect(ids, Composite.flatten_list([output]), state) |> shaped_like(out)
  end

  defp lower(:runtime_call, [input, fun, output, options], out, state) do
    {ids, state} = flat_values(input, state)

    {:call, fun, options, templates(input), output}
    |> callback(ids, Composite.flatten_list([output]), state)
    |> shaped_like(out)
  end

  defp lower(name, arguments, out, state) do
    {op, operands} = Ops.translate(name, out, arguments)
    {ids, state} = values(operands, state)
    add(state, {:op, op, out.type}, ids)
  end

  defp shaped_like({ids, state}, %Tensor{type: {:tuple, _}}), do: {ids, state}
  defp shaped_like({[id], state}, _tensor), do: {id, state}

  defp branches([], last, state), do: flat_values(last, state)

  defp branches([{condition, body} | others], last, state) do
    {condition, state} = value(condition, state)
    {then, state} = flat_values(body, state)
    {otherwise, state} = branches(others, last, state)
    add(state, {:if, {[], then}, {[], otherwise}}, [condition], length(then))
  end

  defp fold(
         node,
         operands,
         %Tensor{data: %Expr{op: :fun, args: [arguments, body, _name]}},
         out,
         state
       ) do
    {ids, state} = values(operands, state)
    {{parameters, results}, state} = region(arguments, body, state)
    {result, state} = add(state, {:op, :as_type, out.type}, results)
    add(state, node.({parameters, [result]}), ids)
  end

  # An implementation of the protocol may not keep to its spec.
  @dialyzer {:no_match, block: 5}
  defp block(%Effect{kind: kind}, _arguments, ids, default, state),
    do: effect(kind, ids, [default], state)

  defp block(block, arguments, ids, default, %{options: %{client: client}} = state) do
    results = Composite.flatten_list([default])

    case {CustomCall.call(block, default, arguments, client),
          Ops.translate_block(block, arguments, client.platform)} do
      {{:ok, %CustomCall.Spec{} = spec}, _} ->
        custom_call(spec, ids, results, state)

      {:skip, {op, _operands}} ->
        {ids, state} = add(state, {:op, op, Ops.block_type(block, results)}, ids, length(results))
        # Some defaults give another type than their block promises, and Nx goes by the default.
        convert(ids, Enum.map(results, & &1.type), state)

      {:skip, nil} ->
        linear_algebra? = state.linear_algebra? or Ops.linear_algebra?(block)
        function(default, ids, %{state | linear_algebra?: linear_algebra?})

      {other, _} ->
        raise ArgumentError,
              "EXLA.CustomCall.call/4 must return :skip or {:ok, spec}, got: #{inspect(other)}"
    end
  end

  defp custom_call(spec, ids, results, state) do
    {ids, state} =
      case spec.operand_element_types do
        :default ->
          {ids, state}

        types when length(types) == length(ids) ->
          convert(ids, Enum.map(types, &Nx.Type.normalize!/1), state)

        other ->
          raise ArgumentError,
                ":operand_element_types must have #{length(ids)} types, got: #{inspect(other)}"
      end

    attributes = Enum.map(spec.attributes, &CustomCall.Attribute.to_native/1)
    node = {:custom_call, spec.call_target_name, attributes, native_types(results)}
    add(state, node, ids, length(results))
  end

  defp convert(ids, types, state) do
    ids
    |> Enum.zip(types)
    |> Enum.map_reduce(state, fn {id, type}, state -> add(state, {:op, :as_type, type}, [id]) end)
  end

  defp observe(callback, observed, also_passed, state) do
    {name, default} =
      case callback do
        {:fn, fun} -> {nil, fun}
        {:named, name, fun} -> {name, fun}
      end

    tensors = Composite.flatten_list([observed | also_passed])
    {ids, state} = values(tensors, state)

    {ids, state} =
      if default || state.options.hooks[name],
        do: callback({:observe, name, default, templates(observed)}, ids, tensors, state),
        else: {ids, state}

    {if(also_passed == [], do: ids, else: Enum.drop(ids, Composite.count(observed))), state}
  end

  defp callback(callback, ids, results, state) do
    kind =
      case callback do
        {:observe, _, _, shown} -> {:observe, length(state.callbacks), Composite.count(shown)}
        {:call, _, _, _, _} -> {:call, length(state.callbacks)}
      end

    effect(kind, ids, results, %{state | callbacks: [callback | state.callbacks]})
  end

  defp effect(kind, ids, results, state) do
    state = %{state | effects: state.effects + 1}
    add(state, {:effect, kind, native_types(results)}, ids, length(results))
  end

  defp native_types(results), do: Enum.map(results, &Tensors.native_type(tensor(&1)))

  defp templates(container), do: Composite.traverse(container, &Tensors.template(tensor(&1)))

  defp tensor(%Tensor{} = tensor), do: tensor
  defp tensor(number), do: Expr.tensor(number)

  defp add(state, node, operands) do
    {id, nodes} = Nodes.add(state.nodes, node, operands)
    {id, %{state | nodes: nodes}}
  end

  defp add(state, node, operands, count) do
    {ids, nodes} = Nodes.add(state.nodes, node, operands, count)
    {ids, %{state | nodes: nodes}}
  end
end
