defmodule EXLA.Test.Doctests do
  @moduledoc false
  # Runs every doctest of one of Nx's modules. A listed example, given by its function and its
  # position among that function's examples, is checked with a tolerance instead of as text.

  import ExUnit.Assertions

  defmacro doctest_with_exceptions(module, exceptions) do
    quote bind_quoted: [module: module, exceptions: exceptions] do
      for {name, body} <- EXLA.Test.Doctests.examples(module, exceptions) do
        test(name, do: unquote(body))
      end
    end
  end

  def examples(module, exceptions) do
    for {function, examples} <-
          Enum.group_by(ExUnit.DocTest.__doctests__(module, []), &hd(String.split(elem(&1, 0)))),
        {{_name, body, _tags}, position} <- Enum.with_index(examples, 1) do
      rule =
        Enum.find_value(exceptions, fn {rule, listed} ->
          position in Map.get(listed, function, []) && rule
        end)

      {"#{inspect(module)}: #{function} example #{position}#{rule && " (#{rule})"}",
       Macro.prewalk(body, &rewrite(&1, rule))}
    end
  end

  defp rewrite({{:., _, [_, :__inspect__]}, _, [value, expected | _]}, rule) when rule != nil do
    quote do:
            EXLA.Test.Doctests.compare(unquote(rule), inspect(unquote(value)), unquote(expected))
  end

  # Nx documents a function that it has deprecated.
  defp rewrite({{:., _, [{:__aliases__, _, [:Nx]}, :reflect]}, _, arguments}, _rule) do
    quote do: apply(Nx, :reflect, unquote(arguments))
  end

  defp rewrite(node, _rule), do: node

  @number ~r/[-+]?\d+\.\d+(e-?\d+)?/

  def compare(rule, actual, expected) do
    assert String.replace(actual, @number, "#") == String.replace(expected, @number, "#")
    tolerance = if expected =~ "f64" and rule == :rounding, do: 1.0e-15, else: tolerance(rule)

    for {ours, theirs} <- Enum.zip(numbers(actual), numbers(expected)),
        compared?(rule, expected) do
      {ours, theirs} = if rule == :signs, do: {abs(ours), abs(theirs)}, else: {ours, theirs}

      assert_in_delta ours,
                      theirs,
                      tolerance * max(abs(theirs), 1),
                      "#{actual}\nis not close to\n#{expected}"
    end
  end

  defp tolerance(:approximate), do: 2.0e-5
  defp tolerance(:approximate_f64), do: 1.0e-7
  defp tolerance(_rule), do: 2.0e-6

  # Any basis of an eigenspace will do, so only the eigenvalues can be compared.
  defp compared?(:basis, expected), do: not (expected =~ "][")
  defp compared?(_rule, _expected), do: true

  defp numbers(text),
    do: for([number | _] <- Regex.scan(@number, text), do: elem(Float.parse(number), 0))
end
