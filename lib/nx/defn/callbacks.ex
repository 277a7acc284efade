defmodule EXLA.Defn.Callbacks do
  @moduledoc false
  # Runs a program's callbacks, in the process that called it.

  alias EXLA.Tensors
  alias Nx.Defn.Composite

  @type t ::
          {:observe, name :: atom, function | nil, input :: term}
          | {:call, function, options :: term, input :: term, output :: term}

  @doc "Returns the operands that the program continues with."
  @spec run(t, list, map) :: list
  def run({:observe, name, default, input}, buffers, hooks) do
    fun = (name && hooks[name]) || default
    fun.(Tensors.from_natives(buffers, input))
    []
  end

  def run({:call, fun, options, input, output}, buffers, _hooks) do
    result = fun.(Tensors.from_natives(buffers, input), options)

    unless matches?(result, output) do
      raise ArgumentError,
            "expected the runtime_call function to match the given output template " <>
              "#{inspect(output)}, got: #{inspect(result)}"
    end

    for leaf <- Composite.flatten_list([result]), do: Tensors.operand(Nx.to_tensor(leaf))
  end

  defp matches?(result, output) do
    Nx.compatible?(result, output)
  rescue
    _not_a_container in [Protocol.UndefinedError, ArgumentError] -> false
  end
end
