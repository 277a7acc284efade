# What lets a signal pad of the core, which knows nothing of Nx, go into a `defn`.

defimpl EXLA.Signal.Traced, for: Nx.Tensor do
  defdelegate emit(tensor, pad, index, condition, change, timeout),
    to: EXLA.Defn.Effect,
    as: :signal
end

defimpl Nx.Container, for: EXLA.Signal do
  # The pads themselves stay behind, so that the compiled program depends only on their shape.
  def traverse(pad, acc, fun) do
    {handle, acc} = fun.(EXLA.Defn.Effect.handle(pad), acc)
    {%{pad | pads: [], handle: handle}, acc}
  end

  def reduce(pad, acc, fun), do: fun.(EXLA.Defn.Effect.handle(pad), acc)

  @spec serialize(EXLA.Signal.t()) :: no_return
  def serialize(_pad) do
    raise(ArgumentError, "a signal pad cannot be serialized. Send EXLA.Signal.to_pointer(pad)")
  end
end
