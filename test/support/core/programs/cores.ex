defmodule EXLA.Test.Programs.Cores do
  @moduledoc false
  # The first ops of a program, with sizes and forms that reach the fast kernels. Ops that are drawn
  # one by one would be too small for those.

  import EXLA.Test.Programs.Draft
  import EXLA.Test.Programs.Operands

  alias EXLA.Test.Programs.{Attention, Draft, Recipes}

  @f32 {:f, 32}

  @doc "Adds a core to the draft, and gives values that the program must return."
  @spec add(atom) :: Draft.value() | [Draft.value()]
  def add(:attention), do: Attention.add()

  def add(:layer) do
    set_style(%{style() | type: one_of(f: 32, f: 32, bf: 16, f: 16, s: 32)})

    m =
      one_of([between(1, 4), between(5, 8), between(9, 40), between(41, 110), between(111, 140)])

    {k, n} = one_of([{between(256, 300), between(256, 300)}, {between(256, 300), 320}])
    {shape, axis} = one_of([{{k, n}, 0}, {{n, k}, 1}])
    x = input(style().type, {m, k})
    y = op(:dot, [x, input(one_of([x.type, {:s, 8}]), shape)], contract_axes: {[1], [axis]})
    y = epilogue(y, [{n}, {m, 1}])

    # So many rows are scattered by several threads.
    if chance?(20),
      do: op(:indexed_add, [y, indices({600, 1}, m), input(y.type, {600, n})], axes: [0]),
      else: y
  end

  def add(:convolution) do
    [channels, filters] = for _ <- 1..2, do: one_of([32, 48, 80])
    [height, width] = for _ <- 1..2, do: between(9, 14)

    # These are for Winograd's method, for packing every other column, and for the depthwise kernels.
    {[channels, width], {_, features, _, _} = kernel, stride} =
      weighted([
        {{[channels, width], {filters, channels, 3, 3}, 1}, 3},
        {{[8, between(40, 150)], {filters, 8, 1, 1}, 2}, 1},
        {{[8, between(3, 90)], {8, 1, 3, 3}, between(1, 2)}, 2}
      ])

    {shape, order, per_filter} =
      one_of([
        {{1, channels, height, width}, [0, 1, 2, 3], {elem(kernel, 0), 1, 1}},
        {{2, height, width, channels}, [0, 3, 1, 2], {elem(kernel, 0)}}
      ])

    # Zeros among the taps send Winograd's method back to the direct one.
    taps = for _ <- 1..53, do: one_of([between(1, 12), between(-12, -1)]) / 4
    kernel_order = one_of([[0, 1, 2, 3], [3, 2, 0, 1], [3, 2, 0, 1]])
    kernel = if kernel_order == [0, 1, 2, 3], do: kernel, else: filters_last(kernel)
    type = if features == 1, do: one_of(f: 32, f: 64), else: @f32
    kernel = if chance?(80), do: input(type, kernel, taps), else: input(type, kernel)

    :conv
    |> op([input(type, shape), kernel],
      padding: for(_ <- 1..2, do: {between(0, 2), between(0, 2)}),
      strides: [stride, stride],
      input_dilation: [1, 1],
      kernel_dilation: [1, 1],
      input_permutation: order,
      kernel_permutation: kernel_order,
      feature_group_size: div(channels, features),
      batch_group_size: 1,
      output_permutation: order
    )
    |> epilogue([per_filter])
  end

  def add(:short_rows) do
    x = input(@f32, {between(32, 300), one_of([between(2, 23), between(24, 130)])})
    op(:sort, [x], axis: 1, direction: one_of([:asc, :desc]))
    op(one_of([:argmax, :argmin]), [x], axis: 1, tie_break: one_of([:low, :high]))
    op(:cumulative_sum, [x], axis: 1)
    op(:take, [op(:transpose, [x], []), input({:s, 32}, {3}, [1, 0, 1])], axis: 0)
    op(:pow, [op(:add, [op(:abs, [x]), input(@f32, {}, [0.5])]), input(@f32, {}, [0.7])])
    op(one_of([:tan, :tanh]), [x])
    Recipes.add(:softmax)
    op(one_of([:sum, :reduce_max, :reduce_min]), [x], axes: [1], keep_axes: true)
  end

  def add(:long_rows) do
    x = input(@f32, {rows, length} = {between(2, 9), between(4000, 20_000)})
    window = one_of([length, between(100, 1000)])
    turned = op(:transpose, [x], [])
    op(:top_k, [x], k: between(1, 40))
    keys = op(:as_type, [x], type: one_of(f: 32, f: 32, f: 64, s: 64))
    op(one_of([:sort, :argsort]), [keys], axis: 1, direction: one_of([:asc, :desc]))
    op(:dot, for(_ <- 1..2, do: input(@f32, {length, rows})), contract_axes: {[0], [0]})
    op(:concatenate, [x, input(@f32, {1, length})], axis: 0)
    op(:dot, for(_ <- 1..2, do: input(@f32, {40_000})), contract_axes: {[0], [0]})
    op(:dot, [turned, input(@f32, {rows, between(2, 20)})], contract_axes: {[1], [0]})

    op(one_of([:window_sum, :window_max]), [x],
      window_dimensions: {1, window},
      strides: [1, window],
      padding: [{0, 0}, {0, one_of([0, 50])}],
      window_dilations: [1, 1]
    )

    state = [{turned.type, turned.shape}]
    {body, _} = block([{{:s, 32}, {}} | state], fn [_, total] -> [op(:add, [total, turned])] end)
    step(:while, [input(@f32, turned.shape)], [times: 2, body: body], state)
  end

  # These have no rule for their error. Their operands are exact, so a plan must give the eager bits.
  def add(:small_systems) do
    {batch, side} = {between(1, 200), between(2, 9)}
    noise = input(@f32, {batch, side, side}, for(_ <- 1..53, do: between(-8, 8) / 4))
    heavy = op(:multiply, [op(:eye, [], shape: noise.shape, type: @f32), input(@f32, {}, [20.0])])
    # Reversed rows need pivoting.
    a = op(:reverse, [op(:add, [noise, heavy])], axes: [1])
    signal = input(@f32, {batch, one_of([8, 16, 30, 64, 400])})
    signal = op(:as_type, [signal], type: one_of(f: 32, c: 64))
    spectrum = op(one_of([:fft, :ifft]), [signal], length: elem(signal.shape, 1), eps: 1.0e-10)
    op(:multiply, for(_ <- 1..2, do: input({:c, 64}, {batch, 70})))
    op(:determinant, [a])

    op(:dot, [a, noise],
      contract_axes: {[between(1, 2)], [between(1, 2)]},
      batch_axes: {[0], [0]}
    )

    op(:solve, [a, input(@f32, {batch, side, between(1, side)})])
    op(one_of([:real, :imag]), [spectrum])
  end

  defp filters_last({filters, channels, height, width}), do: {height, width, channels, filters}

  # A bias, a batch norm, a residual or a ReLU, which the kernel before them may absorb.
  defp epilogue(y, shapes) do
    Enum.reduce(1..between(0, 4)//1, y, fn _, y ->
      name = one_of(~w(add add subtract multiply divide max min)a)
      op(name, shuffle([y, input(y.type, one_of([{}, y.shape | shapes]))]))
    end)
  end
end
