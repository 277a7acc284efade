defmodule EXLA.Op do
  @moduledoc false
  # Turns an op's name and keyword options into the term that the NIF decodes. The options are those
  # that Nx hands to a backend, so EXLA.Graph and the Nx adapter both go through here.

  @type t :: atom | tuple

  @reducers %{
    sum: :sum,
    product: :product,
    reduce_max: :max,
    reduce_min: :min,
    all: :all,
    any: :any
  }
  @windows Map.new([:sum, :product, :max, :min], &{:"window_#{&1}", &1})
  @cumulative Map.new([:sum, :product, :max, :min], &{:"cumulative_#{&1}", &1})
  @window_options [:window_dimensions, :strides, :padding, :window_dilations]

  @conv_options ~w(strides padding input_dilation kernel_dilation feature_group_size
                   batch_group_size input_permutation kernel_permutation output_permutation)a

  groups = [
    {[:iota], [:shape, :axis]},
    {[:eye, :reshape], [:shape]},
    {[:broadcast], [:shape, :axes]},
    {[:pad], [:padding]},
    {[:slice], [:lengths, :strides]},
    {[:concatenate, :stack, :take, :take_along_axis], [:axis]},
    {[:transpose, :reverse, :gather, :indexed_add, :indexed_put], [:axes]},
    {Map.keys(@reducers), [:axes, :keep_axes]},
    {[:argmax, :argmin], [:axis, :keep_axis, :tie_break]},
    {Map.keys(@cumulative), [:axis, :reverse]},
    {[:window_scatter_max, :window_scatter_min | Map.keys(@windows)], @window_options},
    {[:sort, :argsort], [:axis, :direction]},
    {[:top_k], [:k]},
    {[:dot], [:contract_axes, :batch_axes]},
    {[:conv], @conv_options},
    {[:fft, :ifft], [:axis, :length, :eps]},
    {[:triangular_solve], [:lower, :left_side, :transform_a]},
    {[:qr], [:mode]},
    {[:svd], [:full_matrices?]}
  ]

  @options for {names, options} <- groups, name <- names, into: %{}, do: {name, options}

  @doc "The options that an op takes."
  @spec options(atom) :: [atom]
  def options(name), do: Map.get(@options, name, [])

  @doc "`shapes` are those of the operands, from which the defaults follow."
  @spec new(atom, [tuple], keyword) :: t
  def new(name, _shapes, _options) when not is_map_key(@options, name), do: name
  def new(:iota, _, options), do: {:iota, required(options, :shape), options[:axis]}
  def new(name, _, options) when name in [:eye, :reshape], do: {name, required(options, :shape)}
  def new(name, [], _options), do: raise(ArgumentError, "#{name} needs an operand")

  def new(:broadcast, [from | _], options) do
    to = required(options, :shape)
    {:broadcast, to, options[:axes] || Enum.take(axes(to), -tuple_size(from))}
  end

  def new(:transpose, [shape | _], options),
    do: {:transpose, options[:axes] || Enum.reverse(axes(shape))}

  def new(:reverse, [shape | _], options), do: {:reverse, options[:axes] || axes(shape)}
  def new(:pad, _, options), do: {:pad, required(options, :padding)}

  def new(name, _, options) when name in [:concatenate, :stack, :take, :take_along_axis],
    do: {name, options[:axis] || 0}

  def new(:slice, [shape | _], options),
    do: {:slice, required(options, :lengths), options[:strides] || each_axis(shape, 1)}

  def new(:gather, shapes, options), do: {:gather, indexed_axes(shapes, options)}
  def new(:indexed_add, shapes, options), do: {:scatter, indexed_axes(shapes, options), true}
  def new(:indexed_put, shapes, options), do: {:scatter, indexed_axes(shapes, options), false}

  def new(name, [shape | _], options) when is_map_key(@reducers, name) do
    {:reduce, Map.fetch!(@reducers, name), options[:axes] || axes(shape),
     options[:keep_axes] || false}
  end

  def new(name, _, options) when name in [:argmax, :argmin] do
    extreme = if name == :argmax, do: :max, else: :min

    {:arg_reduce, extreme, options[:axis], options[:keep_axis] || false,
     choice(options, :tie_break, :low, :high)}
  end

  def new(name, _, options) when is_map_key(@cumulative, name) do
    {:cumulative, Map.fetch!(@cumulative, name), options[:axis] || 0, options[:reverse] || false}
  end

  def new(name, [shape | _], options) when is_map_key(@windows, name) do
    {:window, Map.fetch!(@windows, name), window(shape, options)}
  end

  def new(:window_scatter_max, [shape | _], options),
    do: {:window_scatter, :max, window(shape, options)}

  def new(:window_scatter_min, [shape | _], options),
    do: {:window_scatter, :min, window(shape, options)}

  def new(name, _, options) when name in [:sort, :argsort] do
    {name, options[:axis] || 0, choice(options, :direction, :asc, :desc)}
  end

  def new(:top_k, _, options), do: {:top_k, required(options, :k)}

  def new(:dot, [left | _] = shapes, options) do
    matrix_product = {[tuple_size(left) - 1], [max(tuple_size(List.last(shapes)) - 2, 0)]}
    {left_contract, right_contract} = pair(options, :contract_axes, matrix_product)
    {left_batch, right_batch} = pair(options, :batch_axes, {[], []})
    {:dot, left_contract, left_batch, right_contract, right_batch}
  end

  def new(:conv, [shape | _], options) do
    spatial = &(options[&1] || Enum.drop(each_axis(shape, &2), 2))
    order = &(options[&1] || axes(shape))

    {:conv, spatial.(:strides, 1), spatial.(:padding, {0, 0}),
     {spatial.(:input_dilation, 1), spatial.(:kernel_dilation, 1)},
     {options[:feature_group_size] || 1, options[:batch_group_size] || 1},
     {order.(:input_permutation), order.(:kernel_permutation), order.(:output_permutation)}}
  end

  def new(name, [shape | _], options) when name in [:fft, :ifft] do
    {axis, eps} = {options[:axis] || tuple_size(shape) - 1, options[:eps] || 0}
    length = options[:length] || (axis in axes(shape) && elem(shape, axis)) || 0
    {:fft, name == :ifft, axis, length, if(is_integer(eps), do: eps / 1, else: eps)}
  end

  def new(:triangular_solve, _, options) do
    flag = &(!!Keyword.get(options, &1, true))
    {:triangular_solve, flag.(:lower), flag.(:left_side), options[:transform_a] || :none}
  end

  def new(:qr, _, options),
    do: if(choice(options, :mode, :reduced, :complete), do: :qr_complete, else: :qr_reduced)

  def new(:svd, _, options),
    do: if(Keyword.get(options, :full_matrices?, true), do: :svd_full, else: :svd_thin)

  @spec window(tuple, keyword) :: tuple
  def window(shape, options) do
    {required(options, :window_dimensions), options[:strides] || each_axis(shape, 1),
     options[:padding] || each_axis(shape, {0, 0}),
     options[:window_dilations] || each_axis(shape, 1)}
  end

  @spec axes(tuple) :: [non_neg_integer]
  def axes(shape) when is_tuple(shape), do: Enum.to_list(0..(tuple_size(shape) - 1)//1)
  def axes(other), do: raise(ArgumentError, "expected a shape, got: #{inspect(other)}")

  defp each_axis(shape, value), do: List.duplicate(value, tuple_size(shape))

  defp indexed_axes([shape | others], options) do
    depth = others |> List.first({}) |> Tuple.to_list() |> List.last(0)
    options[:axes] || Enum.take(axes(shape), depth)
  end

  defp required(options, key),
    do: options[key] || raise(ArgumentError, "the option #{inspect(key)} is required")

  defp pair(options, key, default) do
    case options[key] || default do
      {_, _} = pair ->
        pair

      other ->
        raise ArgumentError,
              "#{inspect(key)} must be {left_axes, right_axes}, got: #{inspect(other)}"
    end
  end

  # Whether the option has the second of its two values.
  defp choice(options, key, default, other) do
    case Keyword.get(options, key, default) do
      ^default ->
        false

      ^other ->
        true

      value ->
        raise ArgumentError,
              "#{inspect(key)} must be #{inspect(default)} or #{inspect(other)}, got: #{inspect(value)}"
    end
  end
end
