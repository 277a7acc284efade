defmodule Embeddings.Model do
  @moduledoc "MiniLM: a BERT encoder, a mean over the tokens, and normalisation."

  import Nx.Defn

  @layers 6
  @heads 12

  @doc "A unit vector for each row of token ids."
  @spec embed(Nx.Tensor.t(), map) :: Nx.Tensor.t()
  deftransform embed(ids, weights) do
    pair = &{weights["#{&1}.weight"], weights["#{&1}.bias"]}

    tables =
      for name <- ~w(word position token_type),
          do: weights["embeddings.#{name}_embeddings.weight"]

    mask = Nx.not_equal(ids, 0)

    0..(@layers - 1)
    |> Enum.reduce(
      norm(look_up(ids, List.to_tuple(tables)), pair.("embeddings.LayerNorm")),
      fn index, x ->
        [query, key, value, mix, mixed_norm, up, down, last_norm] =
          for name <-
                ~w(attention.self.query attention.self.key attention.self.value attention.output.dense attention.output.LayerNorm intermediate.dense output.dense output.LayerNorm),
              do: pair.("encoder.layer.#{index}.#{name}")

        x
        |> attend(mask, query, key, value, mix)
        |> norm(mixed_norm)
        |> feed_forward(up, down)
        |> norm(last_norm)
      end
    )
    |> pool(mask)
  end

  defnp look_up(ids, {words, positions, types}) do
    Nx.take(words, ids) + Nx.slice_along_axis(positions, 0, Nx.axis_size(ids, 1)) + types[0]
  end

  defnp dense(x, {kernel, bias}), do: Nx.dot(x, [2], kernel, [1]) + bias

  defnp norm(x, {scale, bias}) do
    centred = x - Nx.mean(x, axes: [-1], keep_axes: true)

    centred * Nx.rsqrt(Nx.mean(centred * centred, axes: [-1], keep_axes: true) + 1.0e-12) * scale +
      bias
  end

  defnp heads(x, layer) do
    {batch, length, _} = Nx.shape(x)

    x
    |> dense(layer)
    |> Nx.reshape({batch, length, @heads, :auto})
    |> Nx.transpose(axes: [0, 2, 1, 3])
  end

  defnp attend(x, mask, query, key, value, mix) do
    queries = heads(x, query)

    scores =
      Nx.dot(queries, [3], [0, 1], heads(x, key), [3], [0, 1]) / Nx.sqrt(Nx.axis_size(queries, 3))

    scores = scores + (mask |> Nx.select(0.0, -1.0e9) |> Nx.new_axis(1) |> Nx.new_axis(1))
    e = Nx.exp(scores - Nx.reduce_max(scores, axes: [-1], keep_axes: true))

    mixed =
      Nx.dot(e / Nx.sum(e, axes: [-1], keep_axes: true), [3], [0, 1], heads(x, value), [2], [0, 1])

    x + (mixed |> Nx.transpose(axes: [0, 2, 1, 3]) |> Nx.reshape(x) |> dense(mix))
  end

  defnp feed_forward(x, up, down) do
    wide = dense(x, up)
    x + dense(wide * 0.5 * (1 + Nx.erf(wide / Nx.sqrt(2))), down)
  end

  defnp pool(x, mask) do
    sum = Nx.sum(x * Nx.new_axis(mask, -1), axes: [1])
    sum * Nx.rsqrt(Nx.sum(sum * sum, axes: [-1], keep_axes: true))
  end
end
