"""Windows on a grid whose taps are shifted slices of an image, and are never materialized."""

from collections.abc import Iterable, Sequence

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from ..._core.basis import list_exponents
from ..._core.criterion import MAX_RESIDUAL, Linearization, Window
from ..._execution.arrays import Array
from ..._execution.xla import clamp, optimization_barrier, sum_rows
from ..._geometry.stencil import StridedStencil

type _Exponents = tuple[int, ...]


class SlidingWindow(Window):
    """A `Window` with its sums unrolled over the taps, for a compiler that fuses them all.

    It also has the arrays of `Window`, which the compiler drops unless other code reads them.
    """

    images: tuple[Array, Array, Array | None] = eqx.field(kw_only=True)
    """The responses, the weights and any inverse scales, in the polyphase layout of `stencil`."""
    stencil: StridedStencil = eqx.field(static=True, kw_only=True)
    degree: int = eqx.field(static=True, kw_only=True)
    basis_factors: Array = eqx.field(kw_only=True)
    """The basis at the offset (1, 1, ...). The sums use integer offsets, which are constants."""

    @property
    def _basis_exponents(self) -> tuple[_Exponents, ...]:
        return list_exponents(len(self.stencil.shape), self.degree)

    @property
    def _moment_exponents(self) -> tuple[_Exponents, ...]:
        """The exponents of the products of two basis monomials."""
        return list_exponents(len(self.stencil.shape), 2 * self.degree)

    def _slice_taps(self, image: Array) -> list[Array]:
        """Return each tap of `image`, in shape (1, points)."""
        return [tap.reshape(1, -1) for tap in self.stencil.slice_taps(image)]

    def _compute_tap_weights(self) -> list[tuple[Array, Array | int]]:
        """Return each tap's weight times the kernel, and its precision."""
        _, weights, inverse_scale = self.images
        inverse_scales = None if inverse_scale is None else self._slice_taps(inverse_scale)
        taps = []
        for index, weight in enumerate(self._slice_taps(weights)):
            kernel_weight = weight * self.kernel[index]
            precision = 1 if inverse_scales is None else self.scale[None] * inverse_scales[index]
            taps.append((kernel_weight, precision))
        return taps

    def _compute_moments(
        self, values: list[Array], all_exponents: Sequence[_Exponents]
    ) -> dict[_Exponents, Array]:
        """Return ``sum(offset**exponents * values)`` over the taps, for each of `all_exponents`.

        The sum runs along the last axis first, because several monomials reuse those row sums.
        """
        rows: dict[tuple, list] = {}
        for (*row, column), value in zip(self.stencil.offsets, values, strict=True):
            rows.setdefault(tuple(row), []).append((column, value))
        row_sums = {
            power: [
                _sum_multiples((column**power, value) for column, value in row)
                for row in rows.values()
            ]
            for power in {exponents[-1] for exponents in all_exponents}
        }
        moments = {}
        for exponents in all_exponents:
            row_factors = np.prod(np.power(list(rows), exponents[:-1]), axis=1)
            terms = zip(row_factors, row_sums[exponents[-1]], strict=True)
            moments[exponents] = _sum_multiples(terms).ravel()
        return moments

    def _assemble_gram(self, moments: dict[_Exponents, Array]) -> Array:
        """Return the Gram matrix, (terms, terms, points), from `moments` of integer offsets."""
        terms = list(zip(self._basis_exponents, self.basis_factors, strict=True))
        return jnp.array(
            [[moments[tuple(np.add(p, q).tolist())] * (a * b) for q, b in terms] for p, a in terms]
        )

    def linearize(self, coefficients: Array, linearization: Linearization) -> tuple[Array, Array]:
        responses, _, _ = self.images
        polynomial = [
            coefficients[term : term + 1] * factor for term, factor in enumerate(self.basis_factors)
        ]
        inverse_scale = 1 / self.scale[None]
        influences = []
        curvatures = []
        for offset, response, (weight, precision) in zip(
            self.stencil.offsets,
            self._slice_taps(responses),
            self._compute_tap_weights(),
            strict=True,
        ):
            monomials = np.prod(np.power(offset, self._basis_exponents), axis=1)
            fitted = _sum_multiples(zip(monomials, polynomial, strict=True))
            residual = (response - fitted) * inverse_scale * precision
            influence, curvature = linearization(clamp(residual, -MAX_RESIDUAL, MAX_RESIDUAL))
            influences.append(weight * precision * influence)
            curvatures.append(weight * precision**2 * curvature)
        score_moments = self._compute_moments(influences, self._basis_exponents)
        gram_moments = self._compute_moments(curvatures, self._moment_exponents)
        score_moments, gram_moments = optimization_barrier((score_moments, gram_moments))
        terms = zip(self._basis_exponents, self.basis_factors, strict=True)
        score = jnp.stack([score_moments[exponents] * factor for exponents, factor in terms])
        return score, self._assemble_gram(gram_moments)

    def compute_design_moments(self, power: int) -> Array:
        taps = self._compute_tap_weights()
        weights = [weight**power * precision**2 for weight, precision in taps]
        return self._assemble_gram(self._compute_moments(weights, self._moment_exponents))


def _sum_multiples(pairs: Iterable[tuple[float, Array]]) -> Array:
    """Sum ``constant * array`` over `pairs`, without multiplying by a constant of 0 or 1."""
    pairs = list(pairs)
    terms = [
        array if constant == 1 else float(constant) * array for constant, array in pairs if constant
    ]
    if not terms:
        _, array = pairs[0]
        return 0 * array
    return sum_rows(terms)
