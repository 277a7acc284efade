defmodule EXLA.Shared.Live do
  @moduledoc false
  # The slots, pads and barriers in a container. They are not copied into a publication, but attached
  # to it. While Nx walks the container, this struct stands for one and has its stored placeholder.

  alias EXLA.Shared.Ref
  alias EXLA.{Barrier, DeviceBuffer, NIF, Signal, Tensors, Terms}

  defstruct [:placeholder]

  @type t :: %__MODULE__{placeholder: tuple}

  @marker :"$exla_live"

  @doc "What a placeholder starts with."
  @spec marker() :: atom
  def marker, do: @marker

  @doc "Replaces what is live, and returns the references to attach, in order."
  @spec take(term) :: {term, [reference]}
  def take(container) do
    {container, refs} = walk(container, [], &take_one/2)
    {container, Enum.reverse(refs)}
  end

  defp take_one(%Nx.Tensor{data: %{__struct__: EXLA.Backend, buffer: buffer}} = tensor, refs) do
    if NIF.slot_attachable(buffer.ref) == {:ok, true},
      do:
        stand_in({:slot, tensor.names, Keyword.keys(tensor.vectorized_axes)}, [buffer.ref], refs),
      else: {tensor, refs}
  end

  defp take_one(%Signal{pads: [_ | _] = pads, stacked?: stacked?}, refs),
    do: stand_in(if(stacked?, do: :stack, else: :pad), pads, refs)

  defp take_one(%Barrier{ref: ref}, refs), do: stand_in(:barrier, [ref], refs)

  defp take_one(%Signal{}, _refs),
    do: raise(ArgumentError, "a signal pad that has been through defn cannot be published")

  defp take_one(%Ref{}, _refs),
    do: raise(ArgumentError, "a reference to a slot cannot be published. Publish the slot itself")

  defp take_one(_other, _refs), do: :descend

  defp stand_in(kind, own, refs) do
    indices = Enum.with_index(own, fn _ref, index -> length(refs) + index end)
    {%__MODULE__{placeholder: {@marker, kind, indices}}, Enum.reverse(own, refs)}
  end

  @doc "Turns the stand-ins into their placeholders, which are plain terms."
  @spec to_placeholders(term) :: term
  def to_placeholders(skeleton) do
    skeleton
    |> walk(nil, &if(is_struct(&1, __MODULE__), do: {&1.placeholder, &2}, else: :descend))
    |> elem(0)
  end

  @doc "What a placeholder stands for, given the attachments as the NIF opened them."
  @spec restore(atom, [tuple]) :: Nx.Tensor.t() | Signal.t() | Barrier.t()
  def restore(:slot, [{:slot, typed}]), do: Tensors.from_buffer(DeviceBuffer.from_typed(typed))
  def restore(:pad, [{:pad, native}]), do: Signal.from_native(native)
  def restore(:stack, pads), do: Signal.stack(Enum.map(pads, &restore(:pad, [&1])))
  def restore(:barrier, [{:barrier, native}]), do: Barrier.from_native(native)

  defp walk(term, acc, replace) do
    Terms.map_reduce(term, acc, fn part, acc ->
      with :descend <- replace.(part, acc), do: if(lazy?(part), do: {part, acc}, else: :descend)
    end)
  end

  # Functions and lazy containers use what they hold to make their tensors, so they are left whole.
  defp lazy?(term) when is_struct(term),
    do: Nx.LazyContainer.impl_for(term) != Nx.LazyContainer.Any

  defp lazy?(term), do: is_function(term)
end

defimpl Nx.LazyContainer, for: EXLA.Shared.Live do
  def traverse(live, acc, _fun), do: {live, acc}
end
