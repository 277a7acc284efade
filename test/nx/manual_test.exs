defmodule EXLA.ManualTest do
  use ExUnit.Case, async: true

  doctest_file("README.md")
  doctest_file("docs/compiler.md")
  doctest_file("docs/sharing.md")
  doctest_file("docs/signals.md")
end
