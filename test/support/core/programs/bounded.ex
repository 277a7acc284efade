defmodule EXLA.Test.Programs.Bounded do
  @moduledoc false
  # The result of an eager op, with a bound on how far a right compiled result can be from it.
  #
  # `error` is nil if every element is exact. Otherwise it is an f64 tensor of absolute bounds, with
  # 0 for an exact element and infinity for one that could be anything, such as the floor of a sine
  # that is nearly 1. Errors come only from what docs/numerics.md allows: approximate functions, the
  # order of sums and products, a product that is not rounded before it is added, and subnormals.
  # `signed?` says whether the signs of its zeros are certain.

  alias EXLA.Test.Values

  defstruct [:value, error: nil, signed?: true]

  @f64 {:f, 64}

  @approximate ~w(exp expm1 log log1p sigmoid sin cos tan sinh cosh tanh asin acos atan asinh acosh
                  atanh rsqrt cbrt erf erfc pow atan2)a
  @monotonic ~w(exp expm1 log log1p sigmoid sinh tanh asin acos atan asinh acosh atanh sqrt rsqrt cbrt
                erf erfc floor ceil round sign)a
  @never_steeper ~w(add subtract min max clip negate abs sin cos)a
  @comparisons ~w(equal not_equal less less_equal greater greater_equal)a
  @sums ~w(sum cumulative_sum dot indexed_add window_scatter_max window_scatter_min)a
  @extremes %{
    reduce_max: :reduce_max,
    reduce_min: :reduce_max,
    cumulative_max: :cumulative_max,
    cumulative_min: :cumulative_max
  }
  @across ~w(product cumulative_product all any argmax argmin sort argsort top_k)a
  @moving ~w(reshape broadcast transpose reverse pad concatenate stack slice put_slice take
             take_along_axis gather indexed_put select)a

  def exact(buffer), do: %__MODULE__{value: buffer}

  @doc "Applies an op, and gives a list of results."
  def op(name, operands, options) do
    signed? = name not in [:add, :subtract | @sums] and Enum.all?(operands, & &1.signed?)

    for result <- Values.eager(name, Enum.map(operands, & &1.value), options) do
      error =
        if unbounded?(name, operands), do: :infinity, else: error(name, operands, options, result)

      %__MODULE__{value: result, error: settle(error, result), signed?: signed?}
    end
  end

  @doc "Gives up on the elements where `mask` is set, or on all."
  def unknown(x, mask \\ 1),
    do: %{x | error: settle(run(:select, [mask, :infinity, x.error || 0]), x.value)}

  @doc "Runs an op on buffers and numbers."
  def run(name, operands, options \\ []) do
    buffers = for x <- operands, do: if(is_struct(x), do: x, else: Values.buffer({@f64, x}))
    hd(Values.eager(name, buffers, options))
  end

  def any?(buffer), do: Values.flat(run(:any, [buffer])) == [1]
  def finite(x), do: run(:less, [size(x), :infinity])

  # There is no rule here for the rounding of complex products and functions. A plan's transform of
  # exact numbers is the eager one.
  defp unbounded?(name, [x]) when name in [:fft, :ifft], do: x.error != nil

  # Products of small quarters are exact, fused or not.
  defp unbounded?(:multiply, [%{value: %{typespec: %{type: {:c, _}}}}, _] = operands) do
    parts = for x <- operands, name <- [:real, :imag], do: run(name, [x.value])
    is_rough = &(any?(run(:remainder, [&1, 0.25])) or any?(run(:greater, [size(&1), 256])))
    Enum.any?(operands, & &1.error) or Enum.any?(parts, is_rough)
  end

  defp unbounded?(name, operands) do
    Enum.any?(operands, &match?({:c, _}, type(&1.value))) and
      name not in (~w(add subtract negate conjugate real imag as_type equal not_equal)a ++ @moving)
  end

  defp error(name, operands, options, result) when name in @moving do
    positions = control_positions(name, length(operands))
    {control, data} = Enum.split_with(Enum.with_index(operands), &(elem(&1, 1) in positions))

    moved =
      if Enum.any?(data, fn {x, _} -> x.error end) do
        errors =
          for {x, position} <- Enum.with_index(operands) do
            if position in positions, do: x.value, else: errors(converted(x, type(result)))
          end

        run(name, errors, options)
      end

    case for({%{error: error}, _} <- control, error, do: error) do
      [] -> moved
      [error] when name == :select -> run(:select, [error, :infinity, moved || 0])
      _ -> :infinity
    end
  end

  defp error(name, operands, options, result)
       when name in @sums or name in @across or is_map_key(@extremes, name) do
    inexact? = Enum.any?(operands, & &1.error)

    cond do
      not float?(result) ->
        if inexact?, do: :infinity

      name in @sums ->
        sum_error(name, operands, options, result)

      inexact? and is_map_key(@extremes, name) ->
        run(@extremes[name], [hd(operands).error], options)

      inexact? ->
        :infinity

      name in [:product, :cumulative_product] ->
        product_error(name, hd(operands), options, result)

      true ->
        nil
    end
  end

  defp error(name, operands, _options, result) do
    touched = total(Enum.map(operands, & &1.error))
    carried = touched && run(:select, [touched, carried(name, operands, touched, result), 0])
    total([carried, own(name, operands, result) | sign_errors(name, operands)])
  end

  defp control_positions(:select, _count), do: [0]
  defp control_positions(:put_slice, count), do: 2..count//1
  defp control_positions(:slice, count), do: 1..count//1

  defp control_positions(name, _) when name in ~w(take take_along_axis gather indexed_put)a,
    do: [1]

  defp control_positions(_name, _count), do: []

  defp converted(x, type),
    do: if(type(x.value) == type, do: x, else: hd(op(:as_type, [x], type: type)))

  # What the errors of an elementwise op's operands become.
  defp carried(name, [a, b], touched, _result) when name in @comparisons do
    margin = total([times(touched, 2), times(total([size(a.value), size(b.value)]), 2 ** -22)])
    gap = size(run(:subtract, [wide(a.value), wide(b.value)]))
    run(:select, [run(:greater, [gap, margin]), 0, :infinity])
  end

  defp carried(name, [_], touched, _result) when name in [:is_nan, :is_infinity],
    do: run(:select, [finite(touched), 0, :infinity])

  defp carried(name, operands, touched, result) do
    cond do
      float?(result) ->
        spread = spread(name, operands, touched)
        rounding = total([times(total([size(result), spread]), epsilon(result)), tiny(result)])
        total([spread, run(:select, [spread, rounding, 0])])

      name == :as_type and float?(hd(operands).value) and elem(type(result), 0) != :c ->
        [low, high] = for x <- ends(hd(operands)), do: run(:as_type, [x], type: type(result))

        run(:select, [
          run(:logical_and, [run(:equal, [low, high]), finite(touched)]),
          0,
          :infinity
        ])

      true ->
        :infinity
    end
  end

  defp spread(name, _operands, touched) when name in [:as_type | @never_steeper], do: touched

  defp spread(name, [x], touched) when name in @monotonic do
    [low, high] = for x <- ends(x), do: run(name, [x])
    run(:select, [finite(touched), size(run(:subtract, [high, low])), :infinity])
  end

  defp spread(:multiply, [a, b], _touched),
    do: total([times(largest(a), errors(b)), times(largest(b), errors(a))])

  defp spread(:divide, [a, b], _touched) do
    least = run(:max, [run(:subtract, [size(b.value), errors(b)]), 0])
    run(:divide, [total([errors(a), times(run(:divide, [largest(a), least]), errors(b))]), least])
  end

  defp spread(_name, _operands, _touched), do: :infinity

  # The error that an elementwise op has even if its operands are exact.
  defp own(name, _operands, result) when name in @approximate do
    if float?(result) do
      bound = total([times(size(result), tolerance(result)), tiny(result)])
      run(:select, [finite(result), bound, 0])
    end
  end

  defp own(:multiply, operands, %{typespec: %{type: {:f, bits}}} = result) when bits >= 32 do
    # A product of two f32 numbers is exact in f64.
    factors = for x <- operands, do: wide(run(:as_type, [x.value], type: {:f, 32}))

    short =
      for {x, factor} <- Enum.zip(operands, factors), do: run(:equal, [wide(x.value), factor])

    whole = run(:equal, [run(:multiply, factors), wide(result)])
    certain = Enum.reduce(short, whole, &run(:logical_and, [&1, &2]))
    bound = total([times(size(result), epsilon(result)), tiny(result)])
    run(:select, [run(:logical_or, [certain, run(:is_nan, [result])]), 0, bound])
  end

  defp own(:bitcast, [x], _result),
    do: if(float?(x.value), do: run(:select, [run(:is_nan, [x.value]), :infinity, 0]))

  defp own(_name, _operands, _result), do: nil

  # These ops make something large of the sign of a zero.
  defp sign_errors(name, operands) when name in [:divide, :rsqrt, :pow, :atan2, :bitcast] do
    sensitive = if name == :divide, do: tl(operands), else: operands

    for %{signed?: false, value: x} <- sensitive,
        float?(x),
        do: run(:select, [x, 0, :infinity])
  end

  defp sign_errors(_name, _operands), do: []

  defp sum_error(name, operands, options, result) do
    {terms, add_up, count} = terms(name, operands, options, result)
    sizes = for x <- terms, do: run(:select, [finite(x.value), size(x.value), 0])
    magnitude = add_up.(sizes)
    unit = if type(result) == @f64, do: 2 ** -52, else: 2 ** -23
    # In some order, a partial sum of large terms overflows.
    fits = run(:less, [magnitude, if(type(result) == @f64, do: 1.0e308, else: 3.4e38)])
    overflow = run(:select, [fits, 0, :infinity])
    reordering = total([times(magnitude, (count + 1) * unit), tiny(result), overflow])
    rounded = &total([&1, times(total([size(result), &1]), epsilon(result))])

    cond do
      Enum.any?(operands -- terms, & &1.error) ->
        :infinity

      Enum.any?(terms, & &1.error) ->
        rounded.(total([reordering, carried_by_sum(name, terms, add_up)]))

      # Small multiples of 1/16, and their products, add up exactly in any order.
      Enum.all?(sizes, &(not any?(run(:remainder, [&1, 0.0625])))) ->
        run(:select, [run(:less, [magnitude, 2 ** 15]), 0, rounded.(reordering)])

      true ->
        rounded.(reordering)
    end
  end

  # The operands that are added up, a function that adds up others like them, and how many at most.
  defp terms(:indexed_add, [x, indices, updates], options, _result) do
    add_up = fn [x, updates] -> run(:indexed_add, [x, indices.value, updates], options) end
    {[x, updates], add_up, elem(indices.value.typespec.shape, 0)}
  end

  defp terms(:dot, [x, _] = operands, options, _result) do
    sizes = for axis <- elem(options[:contract_axes], 0), do: elem(x.value.typespec.shape, axis)
    {operands, &run(:dot, &1, Keyword.delete(options, :type)), Enum.product(sizes)}
  end

  defp terms(name, [x], options, result),
    do: {[x], &run(name, &1, Keyword.delete(options, :type)), term_count(x, options, result)}

  defp terms(_window_scatter, [_x, source, initial], options, _result) do
    count = Tuple.product(options[:window_dimensions])

    add_up = fn [source, initial] ->
      total([times(run(:reduce_max, [source]), count), initial])
    end

    {[source, initial], add_up, count}
  end

  defp term_count(%{value: %{typespec: %{shape: shape}}}, options, result) do
    if axis = options[:axis],
      do: elem(shape, axis),
      else: div(Tuple.product(shape), Tuple.product(result.typespec.shape))
  end

  defp carried_by_sum(:dot, [a, b], add_up),
    do: total([add_up.([largest(a), errors(b)]), add_up.([errors(a), largest(b)])])

  defp carried_by_sum(_name, terms, add_up), do: add_up.(Enum.map(terms, &errors/1))

  # The order of the factors must not decide whether a partial product overflows or vanishes.
  defp product_error(name, x, options, result) do
    sizes = run(:select, [x.value, size(x.value), 1])

    extent =
      run(name, [run(:max, [sizes, run(:divide, [1, sizes])])], Keyword.delete(options, :type))

    relative = term_count(x, options, result) * 2 ** -23 + epsilon(result)
    bound = total([times(size(result), relative), tiny(result)])
    run(:select, [run(:less, [extent, 1.0e30]), bound, :infinity])
  end

  # Adds the error of flushing subnormals, and gives up where a result may or may not be finite.
  defp settle(error, result) do
    if error = total([error, subnormals(result)]) do
      error = run(:broadcast, [error], shape: result.typespec.shape)

      safe =
        if float?(result), do: run(:less, [total([size(result), error]), limit(result)]), else: 0

      if any?(error), do: run(:select, [error, run(:select, [safe, error, :infinity]), 0])
    end
  end

  defp subnormals(%{typespec: %{type: type}} = x) when type in [f: 32, bf: 16, f: 64],
    do: run(:select, [run(:logical_and, [x, run(:less, [size(x), tiny(x)])]), tiny(x), 0])

  defp subnormals(_x), do: nil

  defp type(buffer), do: buffer.typespec.type
  defp float?(buffer), do: elem(type(buffer), 0) in [:f, :bf, :f8_e4m3fn]
  defp wide(buffer), do: run(:as_type, [buffer], type: @f64)
  defp size(buffer), do: run(:abs, [wide(buffer)])
  defp times(a, b), do: run(:multiply, [a, b])
  defp errors(x), do: x.error || run(:broadcast, [0], shape: x.value.typespec.shape)
  defp largest(x), do: total([size(x.value), x.error])

  defp ends(x),
    do: for(name <- [:subtract, :add], do: run(name, [wide(x.value), times(x.error, 2)]))

  defp total(terms) do
    case Enum.reject(terms, &is_nil/1) do
      [] -> nil
      terms -> Enum.reduce(terms, &run(:add, [&1, &2]))
    end
  end

  # For each float type: the gap above 1, the smallest normal number, the largest number, and the
  # relative bound on approximate functions.
  @formats %{
    {:f, 64} => {2 ** -52, 2 ** -1022, 1.0e308, 1.0e-13},
    {:f, 32} => {2 ** -23, 2 ** -126, 3.4e38, 4.0e-6},
    {:bf, 16} => {2 ** -7, 2 ** -126, 3.3e38, 0.008},
    {:f, 16} => {2 ** -10, 2 ** -14, 65504, 0.001},
    {:f, 8} => {0.25, 2 ** -14, 57344, 0.25},
    {:f8_e4m3fn, 8} => {0.125, 2 ** -6, 448, 0.25}
  }

  defp epsilon(x), do: elem(@formats[type(x)], 0)
  defp tiny(x), do: elem(@formats[type(x)], 1)
  defp limit(x), do: elem(@formats[type(x)], 2)
  defp tolerance(x), do: elem(@formats[type(x)], 3)
end
