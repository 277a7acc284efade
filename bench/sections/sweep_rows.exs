defmodule Bench.Sweep.Rows do
  @moduledoc """
  The sweep's rows by family, each with its name, its inputs, our function and the peers' expressions.

  NumPy is left out where it has no such operation or type.
  """

  @matrix "normal(1000, 1000)"
  @positive "positive(1000, 1000)"
  @integers "below(1000, 1000, 1000).astype(s32)"
  @bytes "below(256, 1000, 1000).astype(u8)"
  @distinct "distinct(1000, 1000).astype(f32)"
  @images "normal(8, 32, 56, 56)"

  @spec all() :: keyword([{String.t(), [String.t()], function, keyword}])
  def all do
    [
      unary: unary(),
      binary: binary(),
      reduction: reduction(),
      order: order(),
      movement: movement(),
      indexing: indexing(),
      product: product(),
      window: window(),
      small: small(),
      threshold: thresholds()
    ]
  end

  defp unary do
    [
      {"sin", [@matrix], &Nx.sin/1, PyTorch: "x.sin()", NumPy: "np.sin(x)"},
      {"tan", ["positive(1000, 1000) - 0.5"], &Nx.tan/1, PyTorch: "x.tan()", NumPy: "np.tan(x)"},
      {"atan", [@matrix], &Nx.atan/1, PyTorch: "x.atan()", NumPy: "np.arctan(x)"},
      {"log", [@positive], &Nx.log/1, PyTorch: "x.log()", NumPy: "np.log(x)"},
      {"log1p", [@positive], &Nx.log1p/1, PyTorch: "x.log1p()", NumPy: "np.log1p(x)"},
      {"tanh", [@matrix], &Nx.tanh/1, PyTorch: "x.tanh()", NumPy: "np.tanh(x)"},
      {"sigmoid", [@matrix], &Nx.sigmoid/1, PyTorch: "x.sigmoid()"},
      {"erf", [@matrix], &Nx.erf/1, PyTorch: "x.erf()"},
      {"erf_inv", ["positive(300, 300) * 0.9 - 0.5"], &Nx.erf_inv/1, PyTorch: "x.erfinv()"},
      {"rsqrt", [@positive], &Nx.rsqrt/1, PyTorch: "x.rsqrt()", NumPy: "1 / np.sqrt(x)"},
      {"floor", [@matrix], &Nx.floor/1, PyTorch: "x.floor()", NumPy: "np.floor(x)"},
      {"exp, f64", ["normal(1000, 1000).astype(f64)"], &Nx.exp/1,
       PyTorch: "x.exp()", NumPy: "np.exp(x)"},
      {"cos, f64", ["normal(1000, 1000).astype(f64)"], &Nx.cos/1,
       PyTorch: "x.cos()", NumPy: "np.cos(x)"},
      {"tanh, bf16", ["normal(1000, 1000).astype(bf16)"], &Nx.tanh/1, PyTorch: "x.tanh()"},
      {"abs, c64", ["normal(500, 1000).view(c64)"], &Nx.abs/1,
       PyTorch: "x.abs()", NumPy: "np.abs(x)"},
      {"normal numbers", ["np.array([0, 42], dtype=np.uint32)"],
       &elem(Nx.Random.normal(&1, shape: {1000, 1000}), 0),
       PyTorch: "torch.randn(1000, 1000)",
       NumPy: "np.random.default_rng().standard_normal((1000, 1000), dtype=np.float32)",
       canonical: "[np.array([a.mean() + 1, a.std(), (a**4).mean()])]",
       bound: 0.02},
      {"f32 to bf16", [@matrix], &Nx.as_type(&1, :bf16), PyTorch: "x.bfloat16()"},
      {"f16 to f32", ["normal(1000, 1000).astype(f16)"], &Nx.as_type(&1, :f32),
       PyTorch: "x.float()", NumPy: "x.astype(np.float32)"},
      {"u8 to f32", [@bytes], &Nx.as_type(&1, :f32),
       PyTorch: "x.float()", NumPy: "x.astype(np.float32)"},
      {"f32 to s32", ["normal(1000, 1000) * 100"], &Nx.as_type(&1, :s32),
       PyTorch: "x.int()", NumPy: "x.astype(np.int32)"}
    ]
  end

  defp binary do
    [
      {"add a row", [@matrix, "normal(1000)"], &Nx.add/2, both("x + y")},
      {"multiply by a column", [@matrix, "normal(1000, 1)"], &Nx.multiply/2, both("x * y")},
      {"subtract along a last axis of 3", ["normal(512, 512, 3)", "normal(3)"], &Nx.subtract/2,
       both("x - y")},
      {"multiply by a number", [@matrix], &Nx.multiply(&1, 2.5), both("x * 2.5")},
      {"divide", [@matrix, @positive], &Nx.divide/2, both("x / y")},
      {"pow", [@positive, @matrix], &Nx.pow/2, both("x ** y")},
      {"atan2", [@matrix, @positive], &Nx.atan2/2,
       PyTorch: "x.atan2(y)", NumPy: "np.arctan2(x, y)"},
      {"max with zero", [@matrix], &Nx.max(&1, 0),
       PyTorch: "x.relu()", NumPy: "np.maximum(x, 0)"},
      {"less", [@matrix, @matrix], &Nx.less/2, both("x < y")},
      {"select", ["normal(1000, 1000) > 0", @matrix, @matrix], &Nx.select/3,
       PyTorch: "torch.where(x, y, z)", NumPy: "np.where(x, y, z)"},
      {"clip", [@matrix], &Nx.clip(&1, -1, 1), both("x.clip(-1, 1)")},
      {"add, f16", ["normal(1000, 1000).astype(f16)", "normal(1000, 1000).astype(f16)"],
       &Nx.add/2, both("x + y")},
      {"multiply, bf16", ["normal(1000, 1000).astype(bf16)", "normal(1000, 1000).astype(bf16)"],
       &Nx.multiply/2, PyTorch: "x * y"},
      {"multiply, c64", ["normal(500, 1000).view(c64)", "normal(500, 1000).view(c64)"],
       &Nx.multiply/2, both("x * y")},
      {"add, u8", [@bytes, @bytes], &Nx.add/2, both("x + y")},
      {"xor, s32", [@integers, @integers], &Nx.bitwise_xor/2, both("x ^ y")},
      {"remainder by 7, s64", ["below(10**9, 1000, 1000)"], &Nx.remainder(&1, 7), both("x % 7")}
    ]
  end

  defp reduction do
    [
      {"sum of columns", [@matrix], &Nx.sum(&1, axes: [0]), both("x.sum(0)")},
      {"sum of rows", [@matrix], &Nx.sum(&1, axes: [1]), both("x.sum(1)")},
      {"sum of a last axis of 3", ["normal(300000, 3)"], &Nx.sum(&1, axes: [1]),
       both("x.sum(1)")},
      {"sum of a middle axis", ["normal(100, 100, 100)"], &Nx.sum(&1, axes: [1]),
       both("x.sum(1)")},
      {"sum of rows, bf16", ["normal(1000, 1000).astype(bf16)"], &Nx.sum(&1, axes: [1]),
       PyTorch: "x.sum(1)"},
      {"sum, s32", [@integers], &Nx.sum/1, both("x.sum(dtype=x.dtype)")},
      {"mean of each channel", [@images], &Nx.mean(&1, axes: [0, 2, 3]),
       both("x.mean((0, 2, 3))")},
      {"variance of rows", [@matrix], &Nx.variance(&1, axes: [1]),
       PyTorch: "x.var(1, correction=0)", NumPy: "x.var(1)"},
      {"maximum of rows", [@matrix], &Nx.reduce_max(&1, axes: [1]),
       PyTorch: "x.amax(1)", NumPy: "x.max(1)"},
      {"minimum of columns, f64", ["normal(1000, 1000).astype(f64)"],
       &Nx.reduce_min(&1, axes: [0]), PyTorch: "x.amin(0)", NumPy: "x.min(0)"},
      {"any of columns", ["normal(1000, 1000) > 3"], &Nx.any(&1, axes: [0]), both("x.any(0)")},
      {"logsumexp of rows", [@matrix], &Nx.logsumexp(&1, axes: [1]), PyTorch: "x.logsumexp(1)"},
      {"argmax", [@distinct], &Nx.argmax/1, both("x.argmax()")},
      {"argmax of rows", [@distinct], &Nx.argmax(&1, axis: 1), both("x.argmax(1)")},
      {"argmin of columns", [@distinct], &Nx.argmin(&1, axis: 0), both("x.argmin(0)")},
      {"cumulative sum", ["normal(10**6)"], &Nx.cumulative_sum/1,
       both("x.cumsum(0)") ++ [bound: 1.0e-3]},
      {"cumulative sum of rows", [@matrix], &Nx.cumulative_sum(&1, axis: 1), both("x.cumsum(1)")},
      {"cumulative maximum of columns", [@matrix], &Nx.cumulative_max(&1, axis: 0),
       PyTorch: "x.cummax(0)[0]", NumPy: "np.maximum.accumulate(x, 0)"}
    ]
  end

  defp order do
    [
      {"sort", ["normal(200000)"], &Nx.sort/1, PyTorch: "x.sort()[0]", NumPy: "np.sort(x)"},
      {"sort of rows", ["normal(200, 1000)"], &Nx.sort(&1, axis: 1),
       PyTorch: "x.sort(1)[0]", NumPy: "np.sort(x, 1)"},
      {"sort of columns, s32", ["below(10**6, 1000, 200).astype(s32)"], &Nx.sort(&1, axis: 0),
       PyTorch: "x.sort(0)[0]", NumPy: "np.sort(x, 0)"},
      {"argsort", ["distinct(200000).astype(f32)"], &Nx.argsort/1, both("x.argsort()")},
      {"median", ["normal(200001)"], &Nx.median/1, PyTorch: "x.median()", NumPy: "np.median(x)"},
      {"top 50 of 8×50000", ["distinct(8, 50000).astype(f32)"], &Nx.top_k(&1, k: 50),
       PyTorch: "x.topk(50)"}
    ]
  end

  defp movement do
    [
      {"transpose to channels last", [@images], &Nx.transpose(&1, axes: [0, 2, 3, 1]),
       PyTorch: "x.permute(0, 2, 3, 1).contiguous()", NumPy: "x.transpose(0, 2, 3, 1).copy()"},
      {"transpose of heads", ["normal(8, 256, 12, 32)"], &Nx.transpose(&1, axes: [0, 2, 1, 3]),
       PyTorch: "x.transpose(1, 2).contiguous()", NumPy: "x.swapaxes(1, 2).copy()"},
      {"transpose, u8", [@bytes], &Nx.transpose/1,
       PyTorch: "x.t().contiguous()", NumPy: "x.T.copy()"},
      {"reverse of rows", [@matrix], &Nx.reverse(&1, axes: [1]),
       PyTorch: "x.flip(1)", NumPy: "x[:, ::-1].copy()"},
      {"broadcast of a row", ["normal(1000)"], &Nx.broadcast(&1, {1000, 1000}),
       PyTorch: "x.expand(1000, -1).contiguous()", NumPy: "np.tile(x, (1000, 1))"},
      {"pad", [@images], &Nx.pad(&1, 0.0, [{0, 0, 0}, {0, 0, 0}, {1, 1, 0}, {1, 1, 0}]),
       PyTorch: "F.pad(x, (1, 1, 1, 1))", NumPy: "np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])"},
      {"concatenate along rows", [@matrix, @matrix], &Nx.concatenate([&1, &2], axis: 1),
       PyTorch: "torch.cat([x, y], 1)", NumPy: "np.concatenate([x, y], 1)"},
      {"stack on a last axis", [@matrix, @matrix], &Nx.stack([&1, &2], axis: 2),
       PyTorch: "torch.stack([x, y], 2)", NumPy: "np.stack([x, y], 2)"},
      {"slice with strides", [@matrix], &Nx.slice(&1, [0, 0], [1000, 1000], strides: 2),
       PyTorch: "x[::2, ::2].contiguous()", NumPy: "x[::2, ::2].copy()"},
      {"put_slice", [@matrix, "normal(100, 1000)"], &Nx.put_slice(&1, [450, 0], &2),
       PyTorch: "x.slice_scatter(y, 0, 450, 550)", NumPy: "put(x, slice(450, 550), y)"},
      {"lower triangle", [@matrix], &Nx.tril/1, PyTorch: "x.tril()", NumPy: "np.tril(x)"}
    ]
  end

  defp indexing do
    [
      {"take of rows", ["normal(30000, 384)", "below(30000, 2000)"], &Nx.take/2,
       PyTorch: "x.index_select(0, y)", NumPy: "x.take(y, 0)"},
      {"take of columns", [@matrix, "below(1000, 500)"], &Nx.take(&1, &2, axis: 1),
       PyTorch: "x.index_select(1, y)", NumPy: "x.take(y, 1)"},
      {"take_along_axis", [@matrix, "below(1000, 1000, 500)"],
       &Nx.take_along_axis(&1, &2, axis: 1),
       PyTorch: "x.gather(1, y)", NumPy: "np.take_along_axis(x, y, 1)"},
      {"gather of scalars", [@matrix, "below(1000, 300000, 2)"], &Nx.gather/2,
       both("x[y[:, 0], y[:, 1]]")},
      {"indexed_add of a million scalars",
       ["normal(10000)", "below(10000, 10**6, 1)", "normal(10**6)"], &Nx.indexed_add/3,
       PyTorch: "x.index_add(0, y[:, 0], z)", NumPy: "add_at(x, y[:, 0], z)"},
      {"indexed_add of rows", ["normal(2000, 256)", "below(2000, 2000, 1)", "normal(2000, 256)"],
       &Nx.indexed_add/3, PyTorch: "x.index_add(0, y[:, 0], z)"},
      {"indexed_put", ["normal(10**6)", "distinct(10**6, 1)[:100000]", "normal(100000)"],
       &Nx.indexed_put/3, PyTorch: "x.index_put((y[:, 0],), z)", NumPy: "put(x, y[:, 0], z)"},
      {"slices at vectorized starts", ["normal(40400)", "np.arange(250) * 160"], &frames/2,
       PyTorch: "x.unfold(0, 400, 1)[y]",
       NumPy: "np.lib.stride_tricks.sliding_window_view(x, 400)[y]"}
    ]
  end

  defp product do
    [
      {"matrix by vector", ["normal(2048, 2048)", "normal(2048)"], &Nx.dot/2, both("x @ y")},
      {"vector by matrix", ["normal(2048)", "normal(2048, 2048)"], &Nx.dot/2, both("x @ y")},
      {"8 rows by a matrix", ["normal(8, 2048)", "normal(2048, 2048)"], &Nx.dot/2, both("x @ y")},
      {"a row by a transposed matrix, bf16",
       ["normal(1, 2048).astype(bf16)", "normal(2048, 2048).astype(bf16)"],
       &Nx.dot(&1, [1], &2, [1]), PyTorch: "F.linear(x, y)"},
      {"100000×20 by 20×5", ["normal(100000, 20)", "normal(20, 5)"], &Nx.dot/2, both("x @ y")},
      {"tall Gram matrix", ["normal(20000, 32)"], &Nx.dot(&1, [0], &1, [0]), both("x.T @ x")},
      {"product, f64", ["normal(400, 400).astype(f64)", "normal(400, 400).astype(f64)"],
       &Nx.dot/2, both("x @ y")},
      {"product, c64", ["normal(200, 400).view(c64)", "normal(200, 400).view(c64)"], &Nx.dot/2,
       both("x @ y")},
      {"96 products of 64×32 by 32×64", ["normal(96, 64, 32)", "normal(96, 32, 64)"],
       &Nx.dot(&1, [2], [0], &2, [1], [0]), both("x @ y")},
      {"inner product", ["positive(10**6)", "positive(10**6)"], &Nx.dot/2, both("x @ y")},
      {"outer product", ["normal(1000)", "normal(1000)"], &Nx.outer/2,
       PyTorch: "x.outer(y)", NumPy: "np.outer(x, y)"},
      {"triangular solve",
       ["np.tril(weights(300, 300)) / 4 + np.eye(300, dtype=f32)", "normal(300, 300)"],
       &Nx.LinAlg.triangular_solve/2,
       PyTorch: "torch.linalg.solve_triangular(x, y, upper=False)"},
      {"1000 inverses of 4×4", ["normal(1000, 4, 4) / 8 + np.eye(4, dtype=f32)"],
       &Nx.LinAlg.invert/1, PyTorch: "x.inverse()", NumPy: "np.linalg.inv(x)"}
    ]
  end

  defp window do
    [
      {"3×3 convolution", ["normal(1, 64, 56, 56)", "normal(64, 64, 3, 3)"],
       &Nx.conv(&1, &2, padding: :same), PyTorch: "F.conv2d(x, y, padding=1)"},
      {"1×1 convolution", [@images, "normal(64, 32, 1, 1)"], &Nx.conv/2,
       PyTorch: "F.conv2d(x, y)"},
      {"7×7 convolution with strides", ["normal(1, 3, 224, 224)", "normal(64, 3, 7, 7)"],
       &Nx.conv(&1, &2, strides: 2), PyTorch: "F.conv2d(x, y, stride=2)"},
      {"depthwise convolution", ["normal(2, 32, 56, 56)", "normal(32, 1, 3, 3)"],
       &Nx.conv(&1, &2, padding: :same, feature_group_size: 32),
       PyTorch: "F.conv2d(x, y, padding=1, groups=32)"},
      {"dilated convolution in one dimension", ["normal(4, 32, 2000)", "normal(32, 32, 5)"],
       &Nx.conv(&1, &2, kernel_dilation: 4), PyTorch: "F.conv1d(x, y, dilation=4)"},
      {"transposed convolution", ["normal(2, 32, 28, 28)", "normal(32, 32, 4, 4)"],
       &transposed_conv/2, PyTorch: "F.conv_transpose2d(x, y, stride=2, padding=1)"},
      {"max-pooling", [@images], &Nx.window_max(&1, {1, 1, 2, 2}, strides: [1, 1, 2, 2]),
       PyTorch: "F.max_pool2d(x, 2)"},
      {"pooling of whole images", [@images], &Nx.window_max(&1, {1, 1, 56, 56}),
       PyTorch: "F.max_pool2d(x, 56)", NumPy: "x.max((2, 3), keepdims=True)"},
      {"pooling with a stride of 1000", ["normal(8, 1, 200000)"],
       &Nx.window_sum(&1, {1, 1, 1000}, strides: [1, 1, 1000]),
       PyTorch: "x.view(8, 1, -1, 1000).sum(3)", NumPy: "x.reshape(8, 1, -1, 1000).sum(3)"},
      {"3×3 window mean", [@images], &Nx.window_mean(&1, {1, 1, 3, 3}),
       PyTorch: "F.avg_pool2d(x, 3, 1)"},
      {"gradient of max-pooling",
       ["distinct(8, 32, 56, 56).astype(f32)", "normal(8, 32, 28, 28)"],
       &Nx.window_scatter_max(&1, &2, 0, {1, 1, 2, 2}, strides: [1, 1, 2, 2]),
       PyTorch: "max_pool_gradient(x, y)"},
      {"FFT of rows of 1024", ["normal(256, 2048).view(c64)"], &Nx.fft/1,
       PyTorch: "torch.fft.fft(x)", NumPy: "np.fft.fft(x)"},
      {"FFT of real rows of 400", ["normal(500, 400)"], &Nx.fft/1,
       PyTorch: "torch.fft.fft(x)", NumPy: "np.fft.fft(x)"}
    ]
  end

  defp small do
    [
      {"multiply, 16×16", ["normal(16, 16)", "normal(16, 16)"], &Nx.multiply/2, both("x * y")},
      {"tanh, 256", ["normal(256)"], &Nx.tanh/1, PyTorch: "x.tanh()", NumPy: "np.tanh(x)"},
      {"sum of rows, 32×10", ["normal(32, 10)"], &Nx.sum(&1, axes: [1]), both("x.sum(1)")},
      {"argmax of rows, 32×10", ["distinct(32, 10).astype(f32)"], &Nx.argmax(&1, axis: 1),
       both("x.argmax(1)")},
      {"product, 4×4", ["normal(4, 4)", "normal(4, 4)"], &Nx.dot/2, both("x @ y")},
      {"product, 32×32", ["normal(32, 32)", "normal(32, 32)"], &Nx.dot/2, both("x @ y")},
      {"sort, 100", ["normal(100)"], &Nx.sort/1, PyTorch: "x.sort()[0]", NumPy: "np.sort(x)"},
      {"take, 16 of 100×8", ["normal(100, 8)", "below(100, 16)"], &Nx.take/2,
       PyTorch: "x.index_select(0, y)", NumPy: "x.take(y, 0)"},
      {"concatenate, 64 and 64", ["normal(64)", "normal(64)"], &Nx.concatenate([&1, &2]),
       PyTorch: "torch.cat([x, y])", NumPy: "np.concatenate([x, y])"}
    ]
  end

  # A cliff sits just past a size at which the kernels change their method.
  defp thresholds do
    by_rows =
      for rows <- [5, 13, 33, 129],
          {name, axis, y} <- [{"", 0, "y"}, {" transposed", 1, "y.T"}] do
        {"#{rows} rows by a#{name} matrix", ["normal(#{rows}, 1024)", "normal(1024, 1024)"],
         &Nx.dot(&1, [1], &2, [axis]), both("x @ #{y}")}
      end

    by_columns =
      for columns <- [5, 9, 17] do
        {"a matrix by #{columns} columns", ["normal(4000, 256)", "normal(256, #{columns})"],
         &Nx.dot/2, both("x @ y")}
      end

    along_rows =
      for length <- [8, 25, 33, 193, 16_385],
          {name, fun, peers} <- [
            {"sum", &Nx.sum(&1, axes: [1]), both("x.sum(1)")},
            {"maximum", &Nx.reduce_max(&1, axes: [1]), PyTorch: "x.amax(1)", NumPy: "x.max(1)"},
            {"argmax", &Nx.argmax(&1, axis: 1), both("x.argmax(1)")},
            {"sort", &Nx.sort(&1, axis: 1), PyTorch: "x.sort(1)[0]", NumPy: "np.sort(x, 1)"},
            {"transpose", &Nx.transpose/1, PyTorch: "x.t().contiguous()", NumPy: "x.T.copy()"}
          ] do
        {"#{name}, rows of #{length}",
         ["distinct(#{div(500_000, length)}, #{length}).astype(f32)"], fun, peers}
      end

    transforms =
      for length <- [16, 33] do
        {"FFT of rows of #{length}", ["normal(4000, #{2 * length}).view(c64)"], &Nx.fft/1,
         PyTorch: "torch.fft.fft(x)", NumPy: "np.fft.fft(x)"}
      end

    products =
      for side <- [2, 4, 9, 33] do
        count = div(4_000_000, side ** 3 + 40)

        {"#{count} products of #{side}×#{side}",
         List.duplicate("normal(#{count}, #{side}, #{side})", 2),
         &Nx.dot(&1, [2], [0], &2, [1], [0]), both("x @ y")}
      end

    depthwise =
      for {channels, side, stride} <- [{1024, 7, 1}, {512, 14, 1}, {32, 56, 2}] do
        {"depthwise convolution of #{side}×#{side}, stride #{stride}",
         ["normal(4, #{channels}, #{side}, #{side})", "normal(#{channels}, 1, 3, 3)"],
         &Nx.conv(&1, &2,
           padding: [{1, 1}, {1, 1}],
           strides: stride,
           feature_group_size: channels
         ), PyTorch: "F.conv2d(x, y, padding=1, stride=#{stride}, groups=#{channels})"}
      end

    others = [
      {"covariance of 4 features", ["normal(100000, 4)", "normal(100000, 4)"],
       &Nx.dot(&1, [0], &2, [0]), both("x.T @ y")},
      {"argmax, rows of 65537", ["distinct(7, 65537).astype(f32)"], &Nx.argmax(&1, axis: 1),
       both("x.argmax(1)")},
      {"sort, rows of 513, f64", ["distinct(974, 513).astype(f64)"], &Nx.sort(&1, axis: 1),
       PyTorch: "x.sort(1)[0]", NumPy: "np.sort(x, 1)"}
    ]

    by_rows ++ by_columns ++ along_rows ++ transforms ++ products ++ depthwise ++ others
  end

  defp both(expression), do: [PyTorch: expression, NumPy: expression]

  defp frames(signal, starts),
    do: signal |> Nx.slice([Nx.vectorize(starts, :frame)], [400]) |> Nx.devectorize()

  defp transposed_conv(x, kernel) do
    options = [input_dilation: 2, padding: [{2, 2}, {2, 2}], kernel_permutation: [1, 0, 2, 3]]
    Nx.conv(x, Nx.reverse(kernel, axes: [2, 3]), options)
  end
end
