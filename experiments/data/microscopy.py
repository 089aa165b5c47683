"""Clean scientific images: cells, stars, lattices and terrain.

`side` is the height and the width of the result, in pixels.
"""

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

from experiments.data.leaves import draw_log_uniform, draw_random_field


def _draw_filaments(rng: np.random.Generator, side: int) -> np.ndarray:
    """Draw random-walk curves with intensities of up to 1."""
    image = Image.new("F", (2 * side, 2 * side))
    pen = ImageDraw.Draw(image)
    heading = rng.uniform(0, 7)
    heading_sigma = draw_log_uniform(rng, 0.05, 3)
    step_length, turn_sigma, max_width = draw_log_uniform(rng, [3, 0.02, 1.5], [25, 0.6, 9])
    for _ in range(int(draw_log_uniform(rng, 5, 500))):
        headings = (
            heading
            + heading_sigma * rng.normal()
            + rng.normal(0, turn_sigma, rng.integers(2, 24)).cumsum()
        )
        path = complex(*rng.uniform(0, 2 * side, 2)) + step_length * np.exp(1j * headings).cumsum()
        width = int(draw_log_uniform(rng, 1, max_width))
        intensity = float(draw_log_uniform(rng, 0.15, 1))
        pen.line(path.view(float).tolist(), fill=intensity, width=width)
    return np.asarray(image.reduce(2))


def _draw_puncta(rng: np.random.Generator, side: int) -> np.ndarray:
    """Draw Gaussian spots with log-normal intensities."""
    seeds = rng.random((side, side)) < draw_log_uniform(rng, 3e-4, 0.05)
    sigma = draw_log_uniform(rng, 0.4, 2.5)
    return (
        8
        * (0.7 + sigma**2)
        * ndimage.gaussian_filter(seeds * rng.lognormal(0, 0.6, seeds.shape), sigma)
    )


def _draw_membranes(rng: np.random.Generator, side: int) -> np.ndarray:
    """Draw the boundaries of Voronoi cells, or the zero contours of a random field."""
    length = draw_log_uniform(rng, 2, 12)
    if rng.random() < 0.5:
        return np.exp(
            -((draw_random_field(rng, (side, side), length) * length / rng.uniform(0.3, 1.2)) ** 2)
        )
    seeds = rng.random((side, side)) < 0.1 / length**2
    seeds[0, 0] = True
    nearest = ndimage.distance_transform_edt(~seeds, return_distances=False, return_indices=True)
    cell_values = rng.random(seeds.shape)[*nearest]
    walls = ndimage.maximum_filter(cell_values, 2) > ndimage.minimum_filter(cell_values, 2)
    return walls * rng.random() + cell_values * rng.random() ** 2


def _draw_nuclei(rng: np.random.Generator, side: int) -> np.ndarray:
    """Draw textured blobs by thresholding a random field."""
    outline = draw_random_field(rng, (side, side), draw_log_uniform(rng, 2, 14)) - rng.uniform(
        0, 1.4
    )
    grain = rng.uniform(0, 0.4) * draw_random_field(
        rng, (side, side), draw_log_uniform(rng, 0.5, 2.5)
    )
    return np.clip(draw_log_uniform(rng, 1, 20) * outline, 0, 1) * np.exp(grain)


def draw_cells(rng: np.random.Generator, side: int) -> np.ndarray:
    """Draw a fluorescence image: stained structures, blurred, with out-of-focus haze."""
    generators = rng.choice(
        [_draw_filaments, _draw_filaments, _draw_puncta, _draw_membranes, _draw_nuclei],
        rng.integers(1, 4),
    )
    image = sum(draw_log_uniform(rng, 0.2, 1) * generate(rng, side) for generate in generators)
    envelope = draw_random_field(rng, (side, side), draw_log_uniform(rng, 8, 30))
    image = image * np.exp(rng.uniform(0, 0.8) * envelope)
    if rng.random() < 0.4:  # a specimen on a dark background
        image = (image + 0.3 * rng.random()) * np.clip(4 * envelope + rng.uniform(-1, 4), 0, 1)
    image = ndimage.gaussian_filter(np.float32(image), draw_log_uniform(rng, 0.7, 3))
    image += 2 * rng.random() ** 2 * ndimage.gaussian_filter(image, draw_log_uniform(rng, 3, 9))
    image *= draw_log_uniform(rng, 60, 255) / (np.quantile(image, 0.997) + 0.02)
    return image + draw_log_uniform(rng, 0.1, 30)


def draw_stars(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Draw Moffat stars on a zero background of `shape`, at least 1.8 samples wide at half maximum.

    Their amplitudes range from 10 gray levels to far above 255.
    """
    image = np.zeros(shape, np.float32)
    sigma = draw_log_uniform(rng, 0.76, rng.choice([0.9, 1.2, 2.2]))
    min_amplitude = (
        draw_log_uniform(rng, 10, 100) if rng.random() < 0.55 else draw_log_uniform(rng, 100, 5000)
    )
    max_amplitude = min_amplitude * draw_log_uniform(rng, 1.5, 1000)
    widths = sigma * draw_log_uniform(rng, 1, rng.choice([1.01, 1.25]), len(shape))
    moffat_beta = rng.choice([2.5, 4, 100, 100])
    for _ in range(1 + int(np.prod(shape[-2:]) * draw_log_uniform(rng, 2e-4, 6e-3))):
        position = rng.random(len(shape)) * shape
        bounds = zip(position.astype(int), shape, strict=True)
        box = tuple(
            slice(max(center - 13, 0), min(center + 15, length)) for center, length in bounds
        )
        squared_radius = sum(
            ((grid - center) / width) ** 2
            for grid, center, width in zip(np.ogrid[box], position, widths, strict=True)
        )
        amplitude = min_amplitude * (max_amplitude / min_amplitude) ** rng.random() ** 1.5
        image[box] += (
            amplitude
            * (1 + (2 ** (1 / moffat_beta) - 1) * squared_radius / np.log(4)) ** -moffat_beta
        )
    return image


def draw_lattice(rng: np.random.Generator, side: int) -> np.ndarray:
    """Draw fringes or a crystal of period 2.5 to 20 pixels, sometimes warped or in grains."""
    coordinates = np.indices((side, side), np.float32)
    is_pixel_aligned = rng.random() < 0.5  # an integer period, so that few distinct values occur
    if rng.random() < 0.4 and not is_pixel_aligned:
        coordinates += [
            draw_log_uniform(rng, 0.1, 4) * draw_random_field(rng, (side, side), 25)
            for _ in range(2)
        ]
    period = draw_log_uniform(rng, 2.5, 20)
    rotation = rng.choice([0, np.pi / 4, *rng.uniform(0, 7, 2)])
    angles = rotation + np.pi * np.array(
        [[0], [0, 1 / 2], [0, 1 / 3, 2 / 3]][rng.choice([0, 1, 1, 2])]
    )
    wave_vectors = np.stack([np.cos(angles), np.sin(angles)], axis=1) / period
    phases = rng.uniform(0, 7, (len(wave_vectors), 1, 1))
    if is_pixel_aligned:
        period = rng.integers(3, 11)
        wave_vectors = (
            np.array([[[1, 1], [1, -1]], [[1, 0], [0, 1]]][int(rng.random() < 0.3)]) / period
        )
        phases = np.pi * rng.integers(4, size=(2, 1, 1)) / rng.choice([1, 1, 2, 3.3])
    pattern = np.cos(2 * np.pi * np.tensordot(wave_vectors, coordinates, 1) + phases).sum(axis=0)
    if period > 5 and rng.random() < 0.4:
        pattern = np.exp(rng.uniform(0.3, 1.3) * pattern)
    pattern = (pattern - pattern.mean()) / pattern.std()
    if rng.random() < 0.3:
        pattern *= np.clip(
            draw_log_uniform(rng, 1, 20) * draw_random_field(rng, (side, side), 25) + 1, 0, 1
        )
    return 128 + draw_log_uniform(rng, 8, 60) * pattern


def draw_terrain(rng: np.random.Generator, side: int) -> np.ndarray:
    """Draw a depth map of ramps and hills, sometimes with occluding objects."""
    coordinates = np.indices((side, side)) / side - 0.5
    shape = (side, side)

    def draw_surface() -> np.ndarray:
        hills = ndimage.gaussian_filter(
            draw_random_field(rng, shape, draw_log_uniform(rng, 4, 50)), 2
        )
        ramp = np.tensordot(rng.normal(0, 100, 2), coordinates, 1)
        return (
            rng.uniform(60, 200)
            + ramp
            + (rng.random() < 0.6) * draw_log_uniform(rng, 2, 50) * hills
        )

    image = draw_surface()
    for _ in range(rng.choice([0, 0, 1, 2])):
        image = np.where(draw_random_field(rng, shape, 20) > 0.7, draw_surface(), image)
    return image
