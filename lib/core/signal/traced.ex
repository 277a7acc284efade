defprotocol EXLA.Signal.Traced do
  @moduledoc false
  # Lets the Nx adapter put a signal or a wait into a compiled program.

  @fallback_to_any true

  @spec emit(t, EXLA.Signal.t(), list, atom | tuple, atom | tuple, timeout) :: t
  def emit(tensor, pad, index, condition, change, timeout)
end

defimpl EXLA.Signal.Traced, for: Any do
  @spec emit(term, EXLA.Signal.t(), list, atom | tuple, atom | tuple, timeout) :: no_return
  def emit(other, _pad, _index, _condition, _change, _timeout) do
    raise ArgumentError, ":after must be a tensor, got: #{inspect(other, limit: 8)}"
  end
end
