import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import ndimage

from jaxlpa._execution.tiling import map_tiles
from jaxlpa._geometry import stencil


@pytest.mark.filterwarnings("ignore:All-NaN")
@pytest.mark.parametrize("radius", [1, 1.5, 2, 2.3])
def test_quantiles_match_numpy(rng, radius):
    array = np.where(rng.random((20, 20)) < 0.4, np.nan, rng.integers(0, 9, (20, 20)))
    offsets = stencil.list_disk_offsets(radius, 2)
    fractions = (1 / 8, 1 / 2, 3 / 4)
    shifted = [array[2 + i : 18 + i, 2 + j : 18 + j] for i, j in offsets]
    actual = jax.jit(lambda a: stencil.apply_quantile_filter(a, offsets, (16, 16), fractions))(
        array
    )
    assert_allclose(actual, np.nanquantile(shifted, fractions, axis=0, method="midpoint"))


def blur_tile(tile):
    return stencil.blur(jnp.nan_to_num(tile), tile.ndim - 2)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("shape", [(5, 2, 70), (3, 1, 37, 301), (1, 3, 9, 11, 13), (40, 1, 3, 4)])
def test_tiled_blur_matches_untiled_blur(rng, shape, traced):
    array = rng.standard_normal(shape).astype(np.float32)

    def blur_in_tiles(array):
        return map_tiles(
            blur_tile,
            array,
            [1] * (len(shape) - 2),
            elements_per_sample=2**12,
            cache_elements=2**20,
        )

    expected = array
    for axis in range(2, len(shape)):
        expected = ndimage.correlate1d(expected, [0.25, 0.5, 0.25], axis, mode="constant")
    assert_allclose(
        (jax.jit(blur_in_tiles) if traced else blur_in_tiles)(array), expected, atol=1e-6
    )
