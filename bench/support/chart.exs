defmodule Bench.Chart do
  @moduledoc "Draws each row's ratio as a bar on a logarithmic scale, with a tick at its target if it has one."

  @spec svg([{String.t(), float, number | nil}]) :: iodata
  def svg(rows) do
    x = &Float.round(290 + 130 * (2 + :math.log10(min(max(&1, 0.01), 4))), 1)
    bottom = 34 + 16 * length(rows)

    grid =
      for ratio <- [0.01, 0.1, 0.5, 1, 2] do
        ~s(<path d="M#{x.(ratio)} 30V#{bottom}" stroke="#ccc"/><text x="#{x.(ratio)}" y="26" text-anchor="middle">#{ratio}×</text>\n)
      end

    bars =
      Enum.with_index(rows, fn {name, ratio, target}, index ->
        {y, colour} = {42 + 16 * index, if(ratio > (target || 1), do: "#c2571a", else: "#2b6cb0")}

        ~s(<text x="282" y="#{y + 4}" text-anchor="end">#{name}</text>) <>
          ~s(<path d="M#{x.(1)} #{y}H#{x.(ratio)}" stroke="#{colour}" stroke-width="10"/>) <>
          if(target, do: ~s(<path d="M#{x.(target)} #{y - 7}v14" stroke="#000"/>), else: "") <>
          ~s(<text x="640" y="#{y + 4}">#{Bench.Table.digits(ratio)}</text>\n)
      end)

    [
      ~s(<svg xmlns="http://www.w3.org/2000/svg" width="720" height="#{bottom + 8}" font-family="sans-serif" font-size="11">\n),
      ~s(<rect width="100%" height="100%" fill="#fff"/>\n),
      ~s(<text x="8" y="12">Our time or memory over the fastest peer's. Left is better.</text>\n),
      grid,
      bars,
      "</svg>\n"
    ]
  end
end
