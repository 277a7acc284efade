defmodule EXLA.Test.Observe do
  @moduledoc false
  # `io_call`, which Nx 0.13 has under its older name.

  import Nx.Defn

  @observe if function_exported?(Code.ensure_loaded!(Nx), :io_call, 2),
             do: {Nx, :io_call},
             else: {Nx.Defn.Kernel, :hook}

  deftransform observe(value, name_or_fun),
    do: apply(elem(@observe, 0), elem(@observe, 1), [value, name_or_fun])
end
