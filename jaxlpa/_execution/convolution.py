"""Convolutions of arrays of shape (planes, height, width, features).

XLA's direct convolution reaches the peak throughput of a CPU, so only an algorithm with fewer
multiplications is faster there. Winograd's F(4 x 4, 3 x 3), as in Lavin and Gray (2016), takes 36
instead of 144 for a block of 4 x 4 outputs.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .arrays import Array, ceil_div
from .xla import cpu_fusion_barrier, sum_rows

Padding = tuple[tuple[int, int], ...]

# Side lengths of the filter, of a block of outputs, and of the block of inputs that it reads.
_FILTER_SIZE = 3
_OUTPUT_SIZE = 4
_INPUT_SIZE = _OUTPUT_SIZE + _FILTER_SIZE - 1


def _build_vandermonde(term_count: int) -> np.ndarray:
    """Return the matrix that evaluates `term_count` coefficients at 0, 1, -1, 2, -2, infinity."""
    finite_rows = np.vander([0, 1, -1, 2, -2], term_count, increasing=True)
    return np.vstack([finite_rows, np.eye(term_count)[-1]])


# Lavin and Gray's matrices A and B', and G applied along both axes.
OUTPUT_TRANSFORM = _build_vandermonde(_OUTPUT_SIZE)
_INPUT_TRANSFORM = np.linalg.inv(_build_vandermonde(_INPUT_SIZE)).T.round(14)
FILTER_TRANSFORM = (
    np.kron(_build_vandermonde(_FILTER_SIZE), _build_vandermonde(_FILTER_SIZE))
    .reshape(_INPUT_SIZE**2, _FILTER_SIZE, _FILTER_SIZE)
    .swapaxes(1, 2)
)


def get_precision(array: Array) -> lax.Precision | None:
    """Return the matmul precision that keeps every digit of `array`, on an accelerator too."""
    return lax.Precision.HIGHEST if array.dtype.itemsize > 2 else None


def convolve(features: Array, weights: Array, padding: Padding, stride: int = 1) -> Array:
    """Cross-correlate zero-padded `features` with `weights`: (height, width, inputs, outputs)."""
    has_winograd_shape = weights.shape[:2] == (_FILTER_SIZE, _FILTER_SIZE) and stride == 1
    if has_winograd_shape and features.dtype.itemsize > 2:
        return convolve_winograd(features, weights, padding)
    return _convolve_directly(features, weights, padding, stride)


def _convolve_directly(features: Any, weights: Any, padding: Padding, stride: int = 1) -> Array:
    """Compute `convolve` with XLA's convolution."""
    return lax.conv_general_dilated(
        features,
        weights,
        (stride, stride),
        padding,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        precision=get_precision(features),
    )


def _multiply_unrolled(matrix: np.ndarray, terms: Sequence[Array], axis: int) -> Array:
    """Return ``sum(matrix[i, k] * terms[k])`` over k, with i along a new `axis`."""
    column_shape = np.roll([-1] + [1] * terms[0].ndim, axis)
    columns = matrix.T.reshape(len(terms), *column_shape).astype(terms[0].dtype)
    pairs = zip(columns, terms, strict=True)
    return sum_rows([column * jnp.expand_dims(term, axis) for column, term in pairs])


def transform_blocks(
    features: Array, padding: Padding, matrix: np.ndarray = _INPUT_TRANSFORM
) -> Array:
    """Apply `matrix` along both axes of blocks at a stride of 4; return (36, blocks, features).

    `features` is first extended by `padding`, and then with zeros to a whole number of blocks.
    """
    plane_count, *lengths, feature_count = features.shape
    block_size = matrix.shape[1]
    stride = _OUTPUT_SIZE
    block_counts = []
    pad_widths = []
    for length, (before, after) in zip(lengths, padding, strict=True):
        block_count = ceil_div(before + length + after - block_size, stride) + 1
        padded_length = stride * (block_count - 1 + ceil_div(block_size, stride))
        block_counts.append(block_count)
        pad_widths.append((before, padded_length - before - length))
    row_count, column_count = block_counts

    data = jnp.pad(cpu_fusion_barrier(features), [(0, 0), *pad_widths, (0, 0)])
    cell_shape = (plane_count, -1, stride, data.shape[2] // stride, stride, feature_count)
    data = cpu_fusion_barrier(data).reshape(cell_shape)
    positions = [divmod(index, stride) for index in range(block_size)]
    rows = [data[:, cell : cell + row_count, phase] for cell, phase in positions]
    data = cpu_fusion_barrier(_multiply_unrolled(matrix, rows, 0))
    columns = [data[..., cell : cell + column_count, phase, :] for cell, phase in positions]
    data = cpu_fusion_barrier(_multiply_unrolled(matrix, columns, 0))
    return data.reshape(_INPUT_SIZE**2, -1, feature_count)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def convolve_winograd(features: Array, weights: Array, padding: Padding) -> Array:
    """Compute `convolve` for 3 x 3 `weights` and a stride of 1, with Winograd's algorithm."""
    plane_count, *lengths, _ = features.shape
    precision = get_precision(features)
    height, width = (
        length + sum(pad_widths) - (_FILTER_SIZE - 1)
        for length, pad_widths in zip(lengths, padding, strict=True)
    )
    row_count = ceil_div(height, _OUTPUT_SIZE)
    column_count = ceil_div(width, _OUTPUT_SIZE)

    filters = jnp.tensordot(FILTER_TRANSFORM.astype(weights.dtype), weights, 2, precision=precision)
    blocks = transform_blocks(features, padding)
    products = cpu_fusion_barrier(jnp.matmul(blocks, filters, precision=precision))
    products = products.reshape(_INPUT_SIZE, _INPUT_SIZE, plane_count, row_count, column_count, -1)
    rows = cpu_fusion_barrier(_multiply_unrolled(OUTPUT_TRANSFORM.T, list(products), 4))
    rows = rows.reshape(_INPUT_SIZE, plane_count, row_count, -1)
    outputs = cpu_fusion_barrier(_multiply_unrolled(OUTPUT_TRANSFORM.T, list(rows), 2))
    padded_shape = (plane_count, _OUTPUT_SIZE * row_count, _OUTPUT_SIZE * column_count, -1)
    return outputs.reshape(padded_shape)[:, :height, :width]


@convolve_winograd.defjvp
def _differentiate_winograd(
    padding: Padding, primals: tuple, tangents: tuple
) -> tuple[Array, Array]:
    """Take the tangent from the direct convolution."""
    outputs = convolve_winograd(*primals, padding)
    _, tangent = jax.jvp(functools.partial(_convolve_directly, padding=padding), primals, tangents)
    return outputs, tangent
