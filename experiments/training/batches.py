"""Training batches of random crops, from a buffer of examples that is renewed as it is used."""

import collections

import jax
import numpy as np
from scipy.linalg import block_diag

from experiments.data.clean_images import KIND_WEIGHTS, RARE_KIND_WEIGHTS, CleanImageSampler
from experiments.data.leaves import draw_log_uniform
from experiments.training.training_examples import TrainingExample, draw_example
from jaxlpa._execution.arrays import ceil_div

_SERIES_ROW_SPACING = 24  # rows this far apart are outside each other's receptive field
BUFFER_CAPACITIES = {"gray": 400, "color": 70, "volume": 40, "series": 20}  # in examples
_MIN_FILL_FRACTION = 0.3  # below this fraction of its capacity, a buffer is filled faster
_VOLUME_PROBABILITY = 0.3  # that a batch which mixes channels has a volume
_SERIES_PROBABILITY = 0.015  # that a single plane is a series rather than a gray image
_IMAGE_SIZE = 256
_VOLUME_SIZE = 128
_VOLUME_DEPTH = 8
_SERIES_LENGTH = 2048


class ExampleBuffer:
    """A cache of training examples that yields batches of `plane_count` square crops.

    Examples are reused, because generating one takes a fifth as long as training on it.
    `oversample_rare` selects `RARE_KIND_WEIGHTS`, and renews the examples three times as often.
    """

    def __init__(
        self, rng: np.random.Generator, crop_size: int, plane_count: int, oversample_rare: bool
    ) -> None:
        self.rng = rng
        self.crop_size = crop_size
        self.plane_count = plane_count
        self.sampler = CleanImageSampler(
            rng, RARE_KIND_WEIGHTS if oversample_rare else KIND_WEIGHTS
        )
        self.uses_per_pixel = 0.4 if oversample_rare else 1.2
        self.buffers = {
            kind: collections.deque(maxlen=capacity) for kind, capacity in BUFFER_CAPACITIES.items()
        }

    def draw_batch(self, mixes_channels: bool) -> TrainingExample:
        """Draw crops, and stack them as one frame of shape (1, plane_count, crop_size, crop_size).

        With `mixes_channels`, the crops include color images and volumes, and the mixing matrix is
        block diagonal. Otherwise each plane is a separate example, and the matrix is None.
        """
        crops = []
        free_plane_count = self.plane_count
        if mixes_channels and self.rng.random() < _VOLUME_PROBABILITY:
            crops.append(self._draw_crop("volume"))
            free_plane_count -= crops[0].plane_count
        while free_plane_count:
            crop = self._draw_crop("color") if mixes_channels and free_plane_count > 2 else None
            if crop is None or crop.plane_count > free_plane_count:
                is_series = self.rng.random() < _SERIES_PROBABILITY
                crop = self._draw_crop("series" if is_series else "gray")
            crops.append(crop)
            free_plane_count -= crop.plane_count
        batch = jax.tree.map(
            lambda *arrays: np.concatenate(arrays, dtype=np.float32)[None],
            *(crop._replace(mixing_matrix=None) for crop in crops),
        )
        if not mixes_channels:
            return batch
        mixing_matrix = block_diag(*(crop.mixing_matrix for crop in crops))
        return batch._replace(mixing_matrix=np.float32(mixing_matrix)[None])

    def _draw_crop(self, kind: str) -> TrainingExample:
        """Crop a buffered example of `kind`, or a new one at the rate set by `uses_per_pixel`."""
        buffer = self.buffers[kind]
        full_size = _VOLUME_SIZE if kind == "volume" else _IMAGE_SIZE
        renewal_probability = (self.crop_size / full_size) ** 2 / self.uses_per_pixel
        fill_probability = 1 - len(buffer) / (_MIN_FILL_FRACTION * BUFFER_CAPACITIES[kind])
        if self.rng.random() < max(renewal_probability, fill_probability):
            buffer.append(self._draw_example(kind))
            return self._crop_example(buffer[-1])
        return self._crop_example(buffer[self.rng.integers(len(buffer))])

    def _draw_example(self, kind: str) -> TrainingExample:
        """Generate a full-size example of `kind`, a key of `BUFFER_CAPACITIES`."""
        rng = self.rng
        if kind == "volume":
            source = self.sampler.draw_volume(_VOLUME_DEPTH, _VOLUME_SIZE)
        elif kind == "series":
            source = self.sampler.draw_series(_SERIES_LENGTH)
        elif kind == "color":
            channel_count = int(rng.choice([3, 2, 4], p=[0.92, 0.04, 0.04]))
            source = self.sampler.draw_image(_IMAGE_SIZE, channel_count)
        else:
            size = _IMAGE_SIZE if rng.random() < 0.9 else int(draw_log_uniform(rng, 24, 240))
            source = self.sampler.draw_image(size, 1)
        return draw_example(rng, source)

    def _crop_example(self, example: TrainingExample) -> TrainingExample:
        """Crop and flip the planes and targets of `example` at random, and pad them with NaN.

        A series is wrapped into rows that lie `_SERIES_ROW_SPACING` apart.
        """
        size = self.crop_size
        _, height, width = example.planes.values.shape
        is_series = height == 1
        length = size * ceil_div(size, _SERIES_ROW_SPACING) if is_series else size
        top = self.rng.integers(max(height - size, 0) + 1)
        left = self.rng.integers(max(width - length, 0) + 1)
        row_step, column_step = self.rng.choice([1, -1], 2)

        def crop_array(array: np.ndarray) -> np.ndarray:
            crop = np.full((len(array), size, size), np.nan, np.float32)
            array = array[:, top : top + size, left : left + length][:, ::row_step, ::column_step]
            if is_series:
                crop[:, ::_SERIES_ROW_SPACING] = array.reshape(len(array), -1, size)
            else:
                crop[:, :height, :width] = array
            return crop

        return example._replace(
            planes=jax.tree.map(crop_array, example.planes),
            targets=jax.tree.map(crop_array, example.targets),
        )
