"""The estimator of `despike` on whole frames: detect the outliers, then inpaint them."""

from collections.abc import Callable
from typing import Any

import equinox as eqx

from ..._execution.arrays import Array
from ..._execution.tiling import map_tiles
from .detection import Detections, OutlierDetector
from .inpainting import MIN_SEARCH_RADIUS, MarkedSamples, inpaint_tile, mark_outliers
from .psf import PsfEstimate, broadcast_to_frames

_INPAINTING_SAMPLES_PER_TASK = 2**17
_MAX_WHOLE_LENGTH = 100  # a shorter axis of a series or an image is not split into tiles


def get_halo(detector: OutlierDetector, dimension: int) -> int:
    """Return how far from a sample the result of `despike_frames` looks."""
    return detector.get_halo(dimension) + _get_search_radius(detector)


def detect_outliers(
    detector: OutlierDetector, values: Array, scale: Array, psf: PsfEstimate
) -> Detections:
    """Apply `detector` to normalized `values` (frames, channels, *space) with a noise `scale`."""
    return _map_detector_tiles(detector, detector, values, scale, psf)


def _map_detector_tiles(
    function: Callable[..., Any],
    detector: OutlierDetector,
    values: Array,
    scale: Array,
    psf: PsfEstimate,
) -> Any:
    """Apply `function`, which takes the arguments of `detector`, to tiles with its halo."""
    dimension = values.ndim - 2
    return map_tiles(
        function,
        (values, scale, *broadcast_to_frames(psf, values.shape[:2])),
        [detector.get_halo(dimension)] * dimension,
        max_whole_length=_MAX_WHOLE_LENGTH if dimension < 3 else 0,
    )


def despike_frames(
    detector: OutlierDetector, values: Array, scale: Array, psf: PsfEstimate
) -> tuple[Array, Array]:
    """Return flags for the outliers among `values`, and a replacement for each flagged sample."""
    detect = eqx.Partial(_detect_and_mark, detector)
    samples = _map_detector_tiles(detect, detector, values, scale, psf)
    radius = _get_search_radius(detector)
    inpaint = eqx.Partial(inpaint_tile, radius)
    return map_tiles(
        inpaint,
        samples,
        [radius] * (values.ndim - 2),
        samples_per_task=_INPAINTING_SAMPLES_PER_TASK,
    )


def _detect_and_mark(detector: OutlierDetector, tile: tuple, has_halo: tuple) -> MarkedSamples:
    """Apply `detector` to a `tile` of values, scales and PSF, and mark the outliers in it."""
    values, scale, *_ = tile
    return mark_outliers(values, scale, detector(tile, has_halo))


def _get_search_radius(detector: OutlierDetector) -> int:
    """Return how far inpainting searches, which is at least the width of the widest outlier."""
    return max(MIN_SEARCH_RADIUS, detector.spike_width or 0)
