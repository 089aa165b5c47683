"""The bandwidths and constants exactly as in the first paper, for n points on the unit cube."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from .._execution.guards import LARGE
from .basis import evaluate_monomials
from .contrasts import Contrast
from .kernels import Kernel, evaluate_kernel


def compute_minimax_bandwidth(n: int, dimension: int, smoothness: float, lipschitz: float) -> float:
    """Return the bandwidth of equation (3.5), for Hölder `smoothness` and constant `lipschitz`."""
    return (lipschitz**2 * n) ** (-1 / (2 * smoothness + dimension))


def compute_bandwidth_range(n: int, dimension: int, degree: int) -> tuple[float, float]:
    """Return h_min and h_max of equation (4.3), for polynomials of `degree`."""
    min_bandwidth = math.log(n) ** (2 / dimension) * n ** (-1 / dimension)
    return min_bandwidth, compute_minimax_bandwidth(n, dimension, degree, 1)


def build_bandwidth_grid(n: int, dimension: int, degree: int) -> np.ndarray:
    """Return the bandwidths h_max / 2**k down to h_min, widest first. The grid may be empty."""
    min_bandwidth, max_bandwidth = compute_bandwidth_range(max(n, 2), dimension, degree)
    count = math.floor(math.log2(max_bandwidth / min_bandwidth)) + 1
    return max_bandwidth / 2.0 ** np.arange(count)


def compute_deviations(n: int, dimension: int, bandwidths: np.ndarray) -> np.ndarray:
    """Return ``S_n(l) = sqrt((1 + l log 2) / (n h_l**dimension))`` for each of `bandwidths`."""
    return np.sqrt((1 + np.arange(len(bandwidths)) * math.log(2)) / (n * bandwidths**dimension))


_EXTRA_NODE_COUNT = 6  # quadrature nodes per half-axis beyond the degree, to integrate the kernel
_MAX_NODE_COUNT = 1e6  # over the whole cube
# The residuals at which psi is evaluated: densely over the Gaussian density, then far into a tail.
_CENTRAL_RESIDUALS = np.linspace(0, 12, 12001)
_TAIL_RESIDUALS = np.geomspace(12, 1e12, 200)


def _build_cube_quadrature(dimension: int, degree: int) -> tuple[np.ndarray, np.ndarray]:
    """Return Gauss-Legendre nodes, as (nodes, dimension), and weights on [-1/2, 1/2]^dimension.

    Each half of an axis has a separate rule, since a kernel may have a kink at zero.
    """
    count = min(degree + _EXTRA_NODE_COUNT, int(_MAX_NODE_COUNT ** (1 / dimension) / 2))
    nodes, weights = np.polynomial.legendre.leggauss(count)
    axis_nodes = np.r_[nodes - 1, nodes + 1] / 4
    axis_weights = np.r_[weights, weights] / 4
    cube_nodes = np.stack(np.meshgrid(*[axis_nodes] * dimension), axis=-1).reshape(-1, dimension)
    cube_weights = math.prod(np.meshgrid(*[axis_weights] * dimension), start=np.ones(())).ravel()
    return cube_nodes, cube_weights


def compute_lepski_constant(
    dimension: int,
    degree: int,
    kernel: Kernel,
    contrast: Contrast,
    power: float,
    curvature: float | None,
) -> float:
    """Return the threshold constant C of equation (4.6), for the risk ``E |error|**power``.

    The default `curvature` is E psi' under standard Gaussian noise.
    """
    z, quadrature_weights = _build_cube_quadrature(dimension, degree)
    z_with_origin = np.r_[z, np.zeros((1, dimension))]
    r = _CENTRAL_RESIDUALS
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        basis = np.asarray(evaluate_monomials(jnp.asarray(z), degree))
        kernel_values = np.asarray(evaluate_kernel(kernel, jnp.asarray(z_with_origin)))
        influence = np.abs(contrast.psi(jnp.asarray(np.r_[r, _TAIL_RESIDUALS])))
    central_influence = influence[: len(r)]
    if influence[-1] > LARGE * central_influence.max():
        raise ValueError(
            f"contrast={contrast!r} has an unbounded psi, so the constant of equation (4.6) is "
            "infinite; use a contrast with a bounded psi, such as Huber()."
        )
    if curvature is None:  # integration by parts gives E psi' = E r psi
        density = np.exp(-(r**2) / 2) / math.sqrt(2 * math.pi)
        curvature = 2 * float(np.trapezoid(r * central_influence * density, r))
    gram = basis.T @ (basis * (quadrature_weights * kernel_values[:-1])[:, None])
    min_eigenvalue = np.linalg.eigvalsh(gram)[0]
    deviation = 2 * kernel_values.max() * max(1, influence.max()) * math.sqrt(power * dimension)
    return float(4 * basis.shape[1] * (1 + deviation) / (curvature * min_eigenvalue))
