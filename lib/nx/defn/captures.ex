defmodule EXLA.Defn.Captures do
  @moduledoc false
  # Device tensors and signal pads inside the function to compile. Nx refuses to trace with them, so
  # they become hidden arguments. Nothing that is cached may refer to one.

  alias EXLA.Defn.{Terms, Trace}
  alias EXLA.{Signal, Tensors}
  alias Nx.Defn.{Composite, Expr}
  alias Nx.Tensor

  @type t :: Tensor.t() | Signal.t()

  @doc "Returns a key like `term` that says only where its captures are and what types they have, and the captures."
  @spec abstract(term) :: {term, [t]}
  def abstract(term) do
    {key, {captures, _positions}} =
      Terms.key_reduce(term, {[], %{}}, fn part, {captures, positions} ->
        if ref = ref(part) do
          known? = is_map_key(positions, ref)
          positions = Map.put_new(positions, ref, map_size(positions))

          {placeholder(part, positions[ref]),
           {if(known?, do: captures, else: [part | captures]), positions}}
        else
          :descend
        end
      end)

    {key, Enum.reverse(captures)}
  end

  @doc "Tells the captures from all others, without keeping them alive."
  @spec identities([t]) :: [charlist]
  def identities(captures), do: Enum.map(captures, &:erlang.ref_to_list(ref(&1)))

  @spec tensor(t) :: Tensor.t()
  def tensor(%Tensor{} = tensor), do: tensor
  def tensor(%Signal{handle: buffer}), do: Tensors.from_buffer(buffer)

  @doc "Traces `fun` as it is. Only if Nx rejects a capture is it traced again with hidden arguments."
  @spec trace(list, function, [t]) :: Trace.t()
  def trace(vars, fun, captures) do
    Trace.new(vars, fun, [], captures)
  rescue
    error ->
      if captures == [] or not rejection?(error), do: reraise(error, __STACKTRACE__)
      first = vars |> Composite.flatten_list() |> length()

      hidden =
        Enum.with_index(
          captures,
          &Expr.parameter(Tensors.template(tensor(&1)), :root, first + &2)
        )

      by_ref = captures |> Enum.map(&ref/1) |> Enum.zip(hidden) |> Map.new()

      {vars, fun} =
        replace({vars, fun}, &(by_ref[ref(&1)] && with_data(&1, by_ref[ref(&1)].data)))

      Trace.new(vars, fun, hidden, captures)
  end

  @doc "Whether this is how Nx refuses a tensor of another backend in an expression."
  @spec rejection?(Exception.t()) :: boolean
  def rejection?(error) do
    is_struct(error, Nx.Defn.IncompatibleBackendsError) or
      (is_struct(error, ArgumentError) and error.message =~ "EXLA.Backend")
  end

  @doc "Replaces the captures in `term`, or the hidden parameters that stand for them, for `restore/2`."
  @spec hide(term, Trace.t()) :: term
  def hide(term, %Trace{captures: []}), do: term

  def hide(term, %Trace{captures: captures, hidden: hidden}) do
    names =
      Enum.with_index(captures, &{ref(&1), &2}) ++ Enum.with_index(hidden, &{&1.data.id, &2})

    positions = Map.new(names)

    replace(term, fn part ->
      position = positions[ref(part) || parameter_id(part)]
      position && placeholder(part, position)
    end)
  end

  @spec restore(term, [t]) :: term
  def restore(term, []), do: term

  def restore(term, captures) do
    replace(term, fn
      {__MODULE__, position, %Tensor{} = template} ->
        %{template | data: Enum.at(captures, position).data}

      {__MODULE__, position, _pad} ->
        Enum.at(captures, position)

      _ ->
        nil
    end)
  end

  defp replace(term, fun) do
    term |> Terms.map_reduce(nil, &if(new = fun.(&1), do: {new, &2}, else: :descend)) |> elem(0)
  end

  defp ref(%Tensor{data: %{__struct__: EXLA.Backend, buffer: %{ref: ref}}}), do: ref
  defp ref(%Signal{handle: %EXLA.DeviceBuffer{ref: ref}}), do: ref
  defp ref(_other), do: nil

  defp parameter_id(%Tensor{data: %Expr{id: id}}), do: id
  defp parameter_id(%Signal{handle: handle}), do: parameter_id(handle)
  defp parameter_id(_other), do: nil

  defp placeholder(%Tensor{} = tensor, position),
    do: {__MODULE__, position, Tensors.template(tensor)}

  defp placeholder(%Signal{shape: shape}, position), do: {__MODULE__, position, shape}

  defp with_data(%Tensor{} = tensor, data), do: %{Tensors.template(tensor) | data: data}

  defp with_data(%Signal{} = pad, data),
    do: %{pad | pads: [], handle: %{tensor(pad) | data: data}}
end
