defmodule EXLA.Shared.Ref do
  @moduledoc """
  A slot as `EXLA.Shared.store/2` and `EXLA.Shared.load/2` take it. It is an `Nx.Container`.
  """

  @derive {Nx.Container, containers: [:handle], keep: [:typespec, :on_gpu?]}
  @derive {Inspect, only: [:typespec]}
  defstruct [:handle, :typespec, on_gpu?: false]

  @type t :: %__MODULE__{handle: Nx.Tensor.t(), typespec: EXLA.Typespec.t(), on_gpu?: boolean}
end
