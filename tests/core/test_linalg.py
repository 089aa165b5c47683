"""Small systems, orthogonal polynomials and blocked Gram matrices, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxlpa import Squared, regress
from jaxlpa._core.basis import fit_orthogonal_polynomials
from jaxlpa._core.linalg import solve_symmetric
from jaxlpa._execution.xla import cpu_fusion_barrier


@pytest.mark.parametrize("term_count", [3, 6])
def test_solve_symmetric_solves_only_free_unknowns(term_count, rng, float64):
    design = rng.standard_normal((20, term_count, 5))
    vector = rng.standard_normal((term_count, 5))
    matrix = np.einsum("tip,tjp->ijp", design, design)
    free = rng.random((term_count, 5)) < 0.8
    solution = np.asarray(jax.jit(solve_symmetric)(matrix, vector, free))
    assert not solution[~free].any()
    for k, mask in enumerate(free.T):
        expected = np.linalg.solve(matrix[mask][:, mask, k], vector[mask, k])
        assert_allclose(solution[mask, k], expected)


def test_orthogonal_polynomials_match_least_squares(rng, float64):
    z, weights, y = rng.uniform(0.1, 1, (3, 8, 2))
    fits = jax.jit(fit_orthogonal_polynomials, static_argnums=4)(z, weights, y, np.zeros(2), 3)
    for k in range(2):
        for degree in range(4):
            fit = np.polynomial.Polynomial.fit(z[:, k], y[:, k], degree, w=weights[:, k] ** 0.5)
            actual = np.sum((fits.coefficients * fits.values)[: degree + 1, k])
            assert_allclose(actual, fit(0), atol=1e-4)
        assert_allclose(
            fits.residual_sum_of_squares[k],
            weights[:, k] @ (y[:, k] - fit(z[:, k])) ** 2,
            atol=1e-6,
        )


def test_regression_with_blocked_gram_matches_least_squares(rng):
    design = np.c_[np.ones(9001), 1e6 + rng.standard_normal((9001, 5)).cumsum(0)]
    y = design[:, 1] - design[:, 2] + rng.standard_normal(9001)
    design[:7000:2, 3] = np.nan
    is_complete = ~np.isnan(design[:, 3])
    expected = np.linalg.lstsq(design[is_complete] - [[0] + 5 * [1e6]], y[is_complete])[0]
    line = regress(design, y, contrast=Squared())
    assert_allclose(line.coefficients[1:], expected[1:], atol=1e-5)


def test_fusion_barrier_prevents_fusion_and_preserves_derivatives():
    def sum_differences(x, barrier=cpu_fusion_barrier):
        return jnp.sum(jnp.diff(barrier(x**3)))

    def count_fusions(barrier):
        compiled = jax.jit(lambda x: sum_differences(x, barrier)).lower(x).compile()
        return compiled.as_text().count(" fusion(")

    x = jnp.arange(1.0, 5000.0) / 1000
    assert count_fusions(cpu_fusion_barrier) > count_fusions(jnp.asarray)
    assert_allclose(
        jax.jit(jax.hessian(sum_differences))(x[:3]), np.diag([-6e-3, 0, 18e-3]), rtol=1e-5
    )
