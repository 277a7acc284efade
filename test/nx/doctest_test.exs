defmodule EXLA.NxDoctestTest do
  use ExUnit.Case, async: true

  import EXLA.Test.Doctests

  setup do
    Nx.default_backend(EXLA.Backend)
    :ok
  end

  # Nx's erf_inv is a single-precision formula. EXLA.BackendTest checks ours to the last digit.
  doctest_with_exceptions(Nx,
    rounding: %{"Nx.acosh/1" => [2], "Nx.erfc/1" => [2], "Nx.log1p/1" => [2]},
    approximate_f64: %{"Nx.erf_inv/1" => [1, 2]}
  )

  doctest_with_exceptions(Nx.Random,
    rounding: %{
      "Nx.Random.gumbel/2" => [2],
      "Nx.Random.multivariate_normal/4" => [2, 4],
      "Nx.Random.normal/4" => [1, 3, 4]
    }
  )

  # EXLA.LinAlgTest checks that the factors of these same matrices multiply back to them.
  doctest_with_exceptions(Nx.LinAlg,
    rounding: %{
      "Nx.LinAlg.cholesky/1" => [1, 2, 3, 5],
      "Nx.LinAlg.determinant/1" => [5, 6, 7, 12],
      "Nx.LinAlg.least_squares/3" => [1, 2, 3],
      "Nx.LinAlg.lu/1" => [1, 3, 4],
      "Nx.LinAlg.matrix_power/2" => [4, 6],
      "Nx.LinAlg.qr/2" => [4],
      "Nx.LinAlg.solve/2" => [1, 4],
      "Nx.LinAlg.triangular_solve/3" => [1, 4, 11]
    },
    approximate: %{"Nx.LinAlg.pinv/2" => [5]},
    signs: %{"Nx.LinAlg.eigh/2" => [3, 4], "Nx.LinAlg.svd/2" => [1, 2, 3]},
    basis: %{"Nx.LinAlg.eigh/2" => [2]}
  )
end
