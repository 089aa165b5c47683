"""Random crops of the public-domain photographs that scikit-image ships.

The images of the benchmarks and of the manual are not among them.
"""

import functools

import numpy as np
import skimage
from PIL import Image

from experiments.data.leaves import IMAGE_SIZE, draw_key, draw_log_uniform

# Relative sampling frequencies. scikit-image's documentation names the photographs' authors.
SAMPLING_WEIGHTS = {
    "coffee": 8,
    "chelsea": 5,
    "rocket": 4,
    "astronaut": 9,
    "grass": 2,
    "gravel": 2,
    "immunohistochemistry": 2,
    "hubble_deep_field": 1,
    "retina": 1,
    "text": 1,
}


@functools.cache
def _load_photograph(name: str) -> Image.Image:
    """Load `skimage.data.<name>` as an RGB image."""
    return Image.fromarray(getattr(skimage.data, name)()).convert("RGB")


def draw_photograph(rng: np.random.Generator) -> np.ndarray:
    """Draw a crop of shape (IMAGE_SIZE, IMAGE_SIZE, 3), with random zoom, rotation and gamma."""
    image = np.asarray(_load_photograph(draw_key(rng, SAMPLING_WEIGHTS)), np.float32)
    crop_size = int(IMAGE_SIZE * draw_log_uniform(rng, 1, 2.2))
    pad_widths = [(0, max(crop_size - length, 0)) for length in image.shape[:2]]
    image = np.pad(image, [*pad_widths, (0, 0)], "reflect")
    row, column = (rng.integers(length - crop_size + 1) for length in image.shape[:2])
    image = image[row : row + crop_size, column : column + crop_size]
    angle = rng.uniform(0, 90) * (crop_size > 1.3 * IMAGE_SIZE and rng.random() < 0.5)
    margin = crop_size // 4

    def rotate_and_resize(plane: np.ndarray) -> Image.Image:
        rotated = Image.fromarray(np.pad(plane, margin, "reflect")).rotate(angle, Image.BICUBIC)
        return rotated.resize(
            (IMAGE_SIZE, IMAGE_SIZE), Image.LANCZOS, (margin, margin, *[margin + crop_size] * 2)
        )

    image = np.dstack([rotate_and_resize(plane) for plane in np.moveaxis(image, 2, 0)])
    return (255 * (image.clip(0) / 255) ** draw_log_uniform(rng, 0.65, 1.4)).astype(np.float32)
