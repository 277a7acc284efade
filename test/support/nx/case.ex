defmodule EXLA.Test.NxCase do
  @moduledoc false

  use ExUnit.CaseTemplate

  using do
    quote do
      import EXLA.Test.NxCase
      import EXLA.Test.Helpers
    end
  end

  setup do
    Nx.default_backend(EXLA.Backend)
    :ok
  end

  def t(data, options \\ []), do: Nx.tensor(data, options)

  def assert_values(tensor, expected) do
    assert if(tensor.shape == {}, do: Nx.to_number(tensor), else: Nx.to_list(tensor)) == expected
  end

  @doc "Compares types, shapes and names exactly, and values within `tolerance`, relative above 1."
  def assert_close(actual, expected, tolerance \\ 1.0e-5, context \\ "") do
    pairs =
      Enum.zip(
        Nx.Defn.Composite.flatten_list([actual]),
        Nx.Defn.Composite.flatten_list([expected])
      )

    assert Nx.Defn.Composite.count(actual) == Nx.Defn.Composite.count(expected)

    for {ours, theirs} <- pairs do
      describe = &Map.take(&1, [:type, :shape, :names, :vectorized_axes])

      close? =
        Enum.zip_reduce(
          Nx.to_flat_list(ours),
          Nx.to_flat_list(theirs),
          true,
          &(&3 and close?(&1, &2, tolerance))
        )

      unless close? and describe.(ours) == describe.(theirs) do
        flunk("#{context}\ngot #{inspect(ours)}\nexpected #{inspect(theirs)}")
      end
    end

    actual
  end

  defp close?(%Complex{} = a, %Complex{} = b, tolerance) do
    scale = if is_number(b.re) and is_number(b.im), do: max(Complex.abs(b), 1), else: 1
    close?(a.re, b.re, tolerance * scale) and close?(a.im, b.im, tolerance * scale)
  end

  defp close?(a, b, tolerance) when is_float(a) and is_float(b),
    do: abs(a - b) <= tolerance * max(abs(b), 1)

  defp close?(a, b, _tolerance), do: a === b

  @doc "The measurements and metadata of the compilations that this process makes during `fun`."
  def compilations(fun) do
    id = make_ref()
    :telemetry.attach(id, [:exla, :compilation], &__MODULE__.forward/4, {self(), id})
    fun.()
    :telemetry.detach(id)
    collect(id)
  end

  def forward(_event, measurements, metadata, {test, id}) do
    if test in [self() | Process.get(:"$callers", [])],
      do: send(test, {id, Map.merge(measurements, metadata)})
  end

  defp collect(id) do
    receive do
      {^id, event} -> [event | collect(id)]
    after
      0 -> []
    end
  end
end
