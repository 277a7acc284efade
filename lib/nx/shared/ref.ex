defmodule EXLA.Shared.Ref do
  @moduledoc """
  A slot as `EXLA.Shared.store/2` and `EXLA.Shared.load/2` take it. It is an `Nx.Container`.
  """

  @derive {Nx.Container, containers: [:handle], keep: [:typespec]}
  @derive {Inspect, only: [:typespec]}
  defstruct [:handle, :typespec]

  @type t :: %__MODULE__{handle: Nx.Tensor.t(), typespec: EXLA.Typespec.t()}
end
