defmodule EXLA.Graph.Value do
  @moduledoc """
  A tensor inside an `EXLA.Graph`. Only its `typespec` field is public.
  """

  @derive {Inspect, only: [:typespec]}
  @enforce_keys [:typespec, :id, :index, :definition]
  defstruct @enforce_keys

  @type t :: %__MODULE__{
          typespec: EXLA.Typespec.t(),
          id: integer,
          index: non_neg_integer,
          definition:
            {node :: tuple, operands :: [t], regions :: [{[t], [t]}], results :: pos_integer}
        }
end
