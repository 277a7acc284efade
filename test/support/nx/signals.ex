defmodule EXLA.Test.Signals do
  @moduledoc false
  # Functions with loops, which other nodes can call too.

  import Nx.Defn

  defn mark_each(pad, x) do
    {_, _, x} =
      while {i = 0, pad, x}, i < 2 do
        {i + 1, pad, EXLA.Signal.signal(pad, [i], value: i + 10, after: x + 1)}
      end

    x
  end

  defn halve(x), do: while(x, Nx.any(x > 1), do: div(x, 2))
  defn show(x), do: print_value(x)
end
