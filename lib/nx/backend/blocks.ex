defmodule EXLA.Backend.Blocks do
  @moduledoc false
  # `Nx.block/4` outside of compiled code.

  alias EXLA.Backend.{Eager, Eigenvectors, Jit, Placement}
  alias EXLA.{Client, CustomCall, Ops}

  @spec run(struct, Nx.Tensor.t() | tuple, list, function) :: Nx.Tensor.t() | tuple
  def run(block, out, arguments, default) do
    placement = Placement.of(arguments)
    client = Client.fetch!(placement[:client])

    cond do
      is_struct(block, EXLA.Defn.Effect) or
          CustomCall.call(block, out, arguments, client) != :skip ->
        compiled(block, out, arguments, default)

      client.platform != :host and evaluated_qr?(block, out) ->
        Jit.run(fn {matrix} -> default.(block, matrix) end, arguments, precision: :highest)

      native = Ops.translate_block(block, arguments, client.platform) ->
        results = native(block, out, native)

        if Eigenvectors.needs_nx_signs?(block, out, arguments),
          do: Eigenvectors.with_nx_signs(results, hd(arguments), &default.(block, &1)),
          else: results

      # The defaults of these are loops, which are slow an op at a time.
      Ops.linear_algebra?(block) ->
        compiled(block, out, arguments, default)

      true ->
        Nx.with_default_backend({EXLA.Backend, placement}, fn ->
          apply(default, [block | arguments])
        end)
    end
  end

  # The evaluator differentiates Nx's own factors, so ours must have their signs. Those of XLA's QR
  # have them only for a real matrix with nothing special about it.
  defp evaluated_qr?(block, out),
    do: is_struct(block, Nx.Block.LinAlg.QR) and is_struct(elem(out, 0).data, Nx.Defn.Expr)

  defp native(block, out, op) do
    outs = if is_tuple(out), do: Tuple.to_list(out), else: [out]
    results = Eager.run_many(outs, Ops.block_type(block, outs), op)
    if is_tuple(out), do: List.to_tuple(results), else: hd(results)
  end

  defp compiled(block, out, arguments, default) do
    {operands, options} = Enum.split_while(arguments, &(not is_list(&1)))
    out = Nx.Defn.Composite.traverse(out, &EXLA.Tensors.template/1)

    Jit.run(
      &Nx.block(block, Tuple.to_list(&1) ++ options, out, default),
      Enum.map(operands, &Nx.to_tensor/1)
    )
  end
end
