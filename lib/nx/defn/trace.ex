defmodule EXLA.Defn.Trace do
  @moduledoc false
  # A function's expression, and the parameters that it was given.

  alias EXLA.Defn.Ids
  alias Nx.Defn.Composite

  @enforce_keys [:result, :parameters, :hidden, :captures]
  defstruct @enforce_keys ++ [read: nil]

  @typedoc "`read` has the positions and contents of the captures that the expression depends on by value."
  @type t :: %__MODULE__{
          result: term,
          parameters: [Nx.Tensor.t()],
          hidden: [Nx.Tensor.t()],
          captures: list,
          read: nil | {[non_neg_integer], list} | :unsteady
        }

  @spec new(list, function, [Nx.Tensor.t()], list) :: t
  def new(vars, fun, hidden, captures) do
    parameters = vars |> Composite.flatten_list() |> Enum.sort_by(& &1.data.args)

    %__MODULE__{
      result: Ids.ascending(fn -> fun.(vars) end),
      parameters: parameters ++ hidden,
      hidden: hidden,
      captures: captures
    }
  end
end
