"""Synthetic training images from the dead leaves model: overlapping shaded and textured shapes.

The images have shape (`IMAGE_SIZE`, `IMAGE_SIZE`, 3), with gray levels of about 0 to 255.
"""

from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from scipy import fft, ndimage

IMAGE_SIZE = 256
_CANVAS_SIZE = 2 * IMAGE_SIZE  # supersampled by 2, to antialias the edges


def draw_log_uniform(rng: np.random.Generator, low: Any, high: Any, size: Any = None) -> Any:
    """Draw `size` numbers from the log-uniform distribution between `low` and `high`."""
    return np.exp(rng.uniform(np.log(low), np.log(high), size))


def draw_key(rng: np.random.Generator, weights: dict[str, float]) -> str:
    """Draw a key of `weights`, with a probability proportional to its value."""
    values = np.array(list(weights.values()))
    return str(rng.choice(list(weights), p=values / values.sum()))


def draw_random_field(
    rng: np.random.Generator, shape: tuple[int, ...], correlation_length: Any
) -> np.ndarray:
    """Draw a smooth periodic Gaussian random field of `shape`, with mean 0 and variance 1.

    `correlation_length` is in samples: a scalar, or one value for each axis.
    """
    frequencies = [*map(fft.fftfreq, shape[:-1]), fft.rfftfreq(shape[-1])]
    lengths = np.broadcast_to(correlation_length, len(shape))
    frequencies = [
        2 * np.pi * length * frequency
        for length, frequency in zip(lengths, frequencies, strict=True)
    ]
    squared_frequency = sum(
        np.float32(frequency**2)
        for frequency in np.meshgrid(*frequencies, indexing="ij", sparse=True)
    )
    noise = fft.rfftn(rng.standard_normal(shape, np.float32))
    field = fft.irfftn(noise / (1 + squared_frequency) ** 2, shape)
    return (field - field.mean()) / field.std()


def draw_texture(rng: np.random.Generator) -> np.ndarray:
    """Draw a periodic pattern of unit variance: grain, fibers, stripes, a weave, patches or veins.

    Its shape is (2 * `IMAGE_SIZE`, 2 * `IMAGE_SIZE`).
    """
    rows, columns = np.meshgrid(*[fft.fftfreq(_CANVAS_SIZE)] * 2, indexing="ij", sparse=True)
    if rng.random() < 0.25:
        phases = np.indices((_CANVAS_SIZE, _CANVAS_SIZE)) * (2 * np.pi / _CANVAS_SIZE)
        pattern = 0
        for axis in range(rng.choice([1, 1, 2])):
            phase_warp = draw_log_uniform(rng, 0.1, 6) * draw_random_field(
                rng, (_CANVAS_SIZE, _CANVAS_SIZE), draw_log_uniform(rng, 10, 60)
            )
            pattern = pattern + np.sin(
                int(draw_log_uniform(rng, 10, 80)) * phases[axis] + phase_warp
            )
    else:
        anisotropy = draw_log_uniform(rng, 1, 12) if rng.random() < 0.6 else 1
        frequency = np.hypot(anisotropy * rows, columns) + draw_log_uniform(rng, 0.003, 0.06)
        noise = fft.fft2(rng.standard_normal((_CANVAS_SIZE, _CANVAS_SIZE), np.float32))
        pattern = fft.ifft2(noise / frequency ** rng.uniform(1, 3.2)).real
    pattern = (pattern - pattern.mean()) / pattern.std()
    match rng.integers(5):
        case 0 | 1:
            pattern = np.tanh(draw_log_uniform(rng, 1, 8) * (pattern - rng.uniform(0, 1.3)))
        case 2:
            pattern = np.abs(pattern) ** rng.uniform(0.3, 1)
    return ((pattern - pattern.mean()) / pattern.std()).astype(np.float32)


def _draw_outline(rng: np.random.Generator) -> np.ndarray:
    """Draw the vertices of a square, polygon or blob of about unit radius, as complex numbers."""
    kind_draw = rng.random()
    angles = np.linspace(0, 2 * np.pi, 48, endpoint=False)
    if kind_draw < 0.25:
        return np.array([1 + 1j, 1 - 1j, -1 - 1j, -1 + 1j]) * 0.8
    if kind_draw < 0.4:
        return np.exp(1j * np.sort(rng.uniform(0, 2 * np.pi, rng.integers(3, 7))))
    orders = np.arange(2, 14)
    amplitudes = rng.normal(0, 0.5 * rng.random(), 12) / orders ** rng.uniform(0.8, 2)
    return np.exp(1j * angles + np.cos(np.outer(angles, orders) + 7 * rng.random(12)) @ amplitudes)


def draw_dead_leaves(rng: np.random.Generator, textures: np.ndarray) -> np.ndarray:
    """Draw a dead leaves image. `textures` is a stack of results of `draw_texture`."""
    leaf_count = int(draw_log_uniform(rng, 60, 2500))
    min_radius = draw_log_uniform(rng, 2.5, 12) * (2500 / leaf_count) ** 0.25
    radii = np.minimum(min_radius * rng.random(leaf_count) ** -rng.uniform(0.5, 0.8), 300)
    radii[:12] = draw_log_uniform(rng, 80, 400, 12)
    radii = radii[np.argsort(-np.log(radii) + rng.normal(0, 1, leaf_count))]
    # Leaves are clustered in 14 groups, each with an orientation and a color.
    group = rng.integers(14, size=leaf_count)
    cluster_radii = draw_log_uniform(rng, 20, 200, 14)[group] + radii
    centers = rng.uniform(0, _CANVAS_SIZE, (14, 2))[group] + cluster_radii[:, None] * rng.normal(
        size=(leaf_count, 2)
    )
    orientations = np.where(rng.random(14) < 0.4, rng.integers(2, size=14) / 2, rng.random(14))
    angles = np.pi * orientations[group] + draw_log_uniform(rng, 0.005, 2, 14)[group] * rng.normal(
        size=leaf_count
    )
    elongation = np.where(rng.random(14) < 0.5, draw_log_uniform(rng, 1, 6, 14), 1)[group]
    elongation = elongation * draw_log_uniform(rng, 1, 1.8, leaf_count)
    outlines = [_draw_outline(rng) for _ in range(30)]
    canvas = Image.new("I", (_CANVAS_SIZE, _CANVAS_SIZE))
    pen = ImageDraw.Draw(canvas)
    for index in range(1, leaf_count):
        outline = outlines[(2 * group[index] + index % 4) % 30]
        vertices = radii[index] * (
            outline.real * elongation[index] + 1j * outline.imag / elongation[index]
        )
        vertices = vertices * np.exp(1j * angles[index]) + complex(*centers[index])
        pen.polygon(vertices.view(float).tolist(), fill=index)
        if radii[index] > 15 and rng.random() < 0.2:  # a rim or a shadow, in another leaf's color
            arc = vertices[: rng.integers(2, len(vertices) + 1)].view(float).tolist()
            pen.line(arc, fill=index - 1, width=int(rng.integers(2, 7)), joint="curve")
    label_map = np.asarray(canvas)

    def map_to_pixels(values: np.ndarray) -> np.ndarray:
        return values.astype(np.float32)[label_map]

    y, x = np.indices(label_map.shape, np.float32)
    x = x - map_to_pixels(centers[:, 0])
    y = y - map_to_pixels(centers[:, 1])
    cosine = map_to_pixels(np.cos(angles))
    sine = map_to_pixels(np.sin(angles))
    along = x * cosine + y * sine
    across = y * cosine - x * sine
    u = np.tanh(along / map_to_pixels(radii * elongation))
    v = np.tanh(across / map_to_pixels(radii / elongation))
    shading_coefficients = draw_log_uniform(rng, 3, 40, 14)[group] * rng.normal(
        size=(3, leaf_count)
    )
    shading = (
        map_to_pixels(shading_coefficients[0]) * u
        + map_to_pixels(shading_coefficients[1]) * v
        + map_to_pixels(shading_coefficients[2]) * (u**2 + v**2)
    )
    zoom = map_to_pixels(draw_log_uniform(rng, 0.6, 1.6, leaf_count))
    rows, columns = ((zoom * offset).astype(int) % _CANVAS_SIZE for offset in (across, along))
    texture_indices = rng.integers(len(textures), size=28)[2 * group + np.arange(leaf_count) % 2]
    grain = textures[texture_indices[label_map], columns, rows]
    strength = draw_log_uniform(rng, 0.5, 35, 14)[group] * draw_log_uniform(
        rng, 0.4, 1.6, leaf_count
    )
    shading += grain * map_to_pixels(strength * rng.choice([-1, 1], leaf_count))

    def draw_colors(count: int) -> np.ndarray:
        return rng.normal(size=(count, 1)) + saturation * rng.normal(size=(count, 3))

    saturation = draw_log_uniform(rng, 0.1, 0.8)
    colors = 35 * draw_colors(14)[group] + draw_log_uniform(rng, 8, 60, (14, 1))[
        group
    ] * draw_colors(leaf_count)
    image = map_to_pixels(colors) + shading[..., None] * map_to_pixels(
        1 + 0.3 * saturation * rng.normal(size=(leaf_count, 3))
    )
    return _apply_optics(rng, 128 + 140 * np.tanh(image / 140))


def _apply_optics(rng: np.random.Generator, supersampled: np.ndarray) -> np.ndarray:
    """Downsample `supersampled` by 2, and add defocus, uneven lighting, sharpening and grain."""

    def blur_image(image: np.ndarray, sigma: float) -> np.ndarray:
        return ndimage.gaussian_filter(image, (sigma, sigma, 0))

    def draw_field(length: float) -> np.ndarray:
        return draw_random_field(rng, (IMAGE_SIZE, IMAGE_SIZE), length)[..., None]

    image = (
        blur_image(supersampled, rng.uniform(0.3, 1.5))
        .reshape(IMAGE_SIZE, 2, IMAGE_SIZE, 2, 3)
        .mean((1, 3))
    )
    defocus = np.clip(draw_field(25) + rng.uniform(-1, 0.5), 0, 1)
    image += defocus * (blur_image(image, draw_log_uniform(rng, 0.7, 3)) - image)
    image *= np.exp(rng.uniform(0, 0.15) * draw_field(draw_log_uniform(rng, 5, 40)))
    image += rng.uniform(0, 1) ** 2 * (image - blur_image(image, 1))
    return image + rng.uniform(0, 1.5) * rng.standard_normal(
        (IMAGE_SIZE, IMAGE_SIZE, 1), np.float32
    )
