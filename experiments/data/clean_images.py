"""Clean training images, volumes and series.

Each has shape (channels, *spatial_shape). Gray levels run from about 0 to 255, except in stars.
"""

from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

from experiments.data import microscopy
from experiments.data.leaves import (
    IMAGE_SIZE,
    draw_dead_leaves,
    draw_key,
    draw_log_uniform,
    draw_random_field,
    draw_texture,
)
from experiments.data.photographs import draw_photograph
from jaxlpa._estimators.denoise.tiling import SLICE_WIDTH

LETTERS = list("ABCDEFGHKMNRSTWXZabcdeghkmnorstuvwxyz0123456789.:=-   ")
KIND_WEIGHTS = {  # relative sampling frequencies
    "photograph": 66,
    "cells": 13,
    "stars": 8,
    "drawing": 6,
    "flat": 7,
    "lattice": 8,
    "terrain": 1.5,
}
RARE_KIND_WEIGHTS = KIND_WEIGHTS | {"drawing": 14, "flat": 12, "lattice": 16}
"""For a short fine-tuning run. These kinds are rare, and an error often affects a whole frame."""
_LEAVES_CACHE_SIZE = 400


class CleanImage(NamedTuple):
    """A noise-free `image` of shape (channels, *spatial_shape), and the `kind` of its content."""

    image: np.ndarray
    kind: str
    stars: np.ndarray | None = None
    """The stars' contribution to `image`."""
    overlay: np.ndarray | None = None
    """A text overlay that an instrument writes over the frame; NaN elsewhere."""
    slice_width: float = SLICE_WIDTH
    """For a volume, the width of the weights with which the network mixes slices."""


class CleanImageSampler:
    """Draws `CleanImage`s, with the relative frequency of each kind given by `kind_weights`.

    Dead leaves images are slow to render, so they come from a cache that is gradually renewed.
    """

    def __init__(
        self, rng: np.random.Generator, kind_weights: dict[str, float] = KIND_WEIGHTS
    ) -> None:
        self.rng = rng
        self.kind_weights = kind_weights
        self.textures = np.stack([self._draw_texture() for _ in range(24)])
        self.leaves_cache = [draw_dead_leaves(rng, self.textures) for _ in range(8)]

    def _draw_texture(self) -> np.ndarray:
        """Draw a synthetic texture, or the high-pass part of a photograph, with unit variance."""
        if self.rng.random() < 0.8:
            return draw_texture(self.rng)
        gray = ndimage.zoom(draw_photograph(self.rng).mean(axis=2), 2, order=1)
        gray -= ndimage.uniform_filter(gray, 41)
        return gray / gray.std()

    def _draw_natural_image(self, side: int, channels: int) -> np.ndarray:
        """Crop a photograph or a dead leaves image to (channels, side, side), with augmentation."""
        rng = self.rng
        if rng.random() < 0.07:
            self.textures[rng.integers(len(self.textures))] = self._draw_texture()
            self.leaves_cache = [
                *self.leaves_cache[-_LEAVES_CACHE_SIZE:],
                draw_dead_leaves(rng, self.textures),
            ]
        source = (
            draw_photograph(rng)
            if rng.random() < 0.45
            else self.leaves_cache[rng.integers(len(self.leaves_cache))]
        )
        row, column = rng.integers(IMAGE_SIZE - side + 1, size=2)
        crop = np.rot90(source[row : row + side, column : column + side], rng.integers(4))
        mixing = rng.dirichlet([0.3] * 3, channels)
        mixing = np.eye(3)[rng.permutation(3)] if channels == 3 else mixing
        crop = np.tensordot(np.float32(mixing), crop[:: rng.choice([-1, 1])], [1, 2]) - 128
        if rng.random() < 0.25:  # blurred and of low contrast, like many real images
            crop = ndimage.gaussian_filter(crop, draw_log_uniform(rng, 0.5, 3), axes=(1, 2))
            crop = crop * draw_log_uniform(rng, 0.25, 1) + rng.uniform(-40, 40)
        return 128 + rng.choice([-1, 1, 1]) * rng.uniform(0.65, 1.2) * crop

    def _draw_graphics(self, side: int) -> np.ndarray:
        """Draw flat shapes, lines, text or a checkerboard, with aliased or smooth edges."""
        rng = self.rng
        supersampling = self.rng.choice([1, 1, 3])
        canvas_size = side * supersampling
        canvas = Image.new("L", (canvas_size, canvas_size), int(rng.integers(256)))
        pen = ImageDraw.Draw(canvas)
        if rng.random() < 0.12:
            cell_shape = supersampling * rng.integers(4, 24, (2, 1, 1))
            cells = np.indices((canvas_size, canvas_size)) // cell_shape
            squares = rng.integers(256, size=2)[(cells[0] + rng.integers(2) * cells[1]) % 2]
            canvas.paste(Image.fromarray(squares.astype(np.uint8)))
        for _ in range(int(draw_log_uniform(rng, 2, 30 + side // 4))):
            gray = int(rng.integers(256))
            endpoints = rng.uniform(-0.3, 1.3, (2, 2)) * canvas_size
            box = np.sort(endpoints, axis=0).ravel().tolist()
            width = int(supersampling * rng.choice([1, 1, 1.5, 2, 3]))
            match rng.integers(8):
                case 0 | 1:
                    pen.ellipse(box, fill=gray, outline=rng.choice([None, 255 - gray]), width=width)
                case 2:
                    pen.rectangle(box, fill=gray)
                case 3:
                    pen.polygon((rng.uniform(-0.3, 1.3, 6) * canvas_size).tolist(), fill=gray)
                case 4 | 5 | 6:
                    if rng.random() < 0.5:
                        axis = rng.integers(2)
                        endpoints[1, axis] = endpoints[0, axis] + rng.normal(0, 0.3)
                    if np.abs(endpoints[0] - endpoints[1]).max() > 30 * supersampling:
                        pen.line(endpoints.ravel().tolist(), fill=gray, width=width)
                case 7:
                    font = ImageFont.load_default(int(supersampling * draw_log_uniform(rng, 8, 28)))
                    text = "\n".join(
                        "".join(rng.choice(LETTERS, 14)) for _ in range(rng.integers(1, 9))
                    )
                    pen.text(tuple(endpoints[0] - canvas_size / 3), text, fill=gray, font=font)
        image = np.asarray(canvas.reduce(int(supersampling)), np.float32)
        if rng.random() < 0.3:
            image = ndimage.gaussian_filter(image, draw_log_uniform(rng, 0.4, 2.5))
        return image + (rng.random() < 0.4) * self._draw_haze((side, side))

    def _draw_haze(self, shape: tuple[int, ...]) -> np.ndarray:
        """Draw a smooth zero-mean background of `shape`."""
        background = draw_random_field(self.rng, shape, draw_log_uniform(self.rng, 2, 30))
        return draw_log_uniform(self.rng, 1, 40) * ndimage.gaussian_filter(background, 2)

    def _draw_overlay(self, side: int) -> np.ndarray:
        """Draw a bar of text at the bottom of a `side` x `side` image that is NaN elsewhere."""
        rng = self.rng
        canvas = Image.new("L", (side, side))
        pen = ImageDraw.Draw(canvas)
        top = int(side * rng.uniform(0.6, 0.9))
        pen.fontmode = rng.choice(["1", "L"])
        font_size = int(rng.integers(8, 18))
        text = "\n".join("".join(rng.choice(LETTERS, 50)) for _ in range(rng.integers(1, 5)))
        pen.text((rng.uniform(0, 30), top + 3), text, 255, ImageFont.load_default(font_size))
        pen.rectangle((0, top, side - 1, side - 1), outline=int(rng.choice([0, 255])))
        pixels = np.asarray(canvas, np.float32)
        return np.where(
            np.arange(side)[:, None] < top, np.nan, pixels if rng.random() < 0.5 else 255 - pixels
        )

    def draw_image(self, side: int, channels: int, kind: str | None = None) -> CleanImage:
        """Draw an image of shape (channels, side, side), of `kind` or else of a random kind."""
        rng = self.rng
        shape = (side, side)
        stars = None
        kind = kind or draw_key(rng, self.kind_weights)
        gains = rng.uniform(0.4, 1.2, (channels, 1, 1)) if channels > 1 else np.ones((1, 1, 1))
        if kind == "photograph":
            image = self._draw_natural_image(side, channels)
        elif kind == "cells":
            stains = np.stack([microscopy.draw_cells(rng, side) for _ in range(channels)])
            image = np.tensordot(
                rng.dirichlet([draw_log_uniform(rng, 0.1, 2)] * channels, channels), stains, 1
            )
        elif kind in ("stars", "flat"):
            image = gains * (
                draw_log_uniform(rng, 20, 200) + (rng.random() < 0.45) * self._draw_haze(shape)
            )
            if kind == "stars":
                stars = gains * microscopy.draw_stars(rng, shape)
                image = image + stars
        elif kind == "drawing":
            image = gains * self._draw_graphics(side)
        else:
            generators = {"lattice": microscopy.draw_lattice, "terrain": microscopy.draw_terrain}
            image = gains * generators[kind](rng, side)
        if channels > 1 and rng.random() < 0.1:  # replace one channel with different content
            other = self.draw_image(side, 1).image[0]
            image[rng.integers(channels)] = (other, 255 - image[0], 100)[rng.integers(3)]
        overlay = self._draw_overlay(side) if side > 64 and rng.random() < 0.05 else None
        return CleanImage(np.float32(image), kind, stars, overlay)

    def draw_volume(self, depth: int, side: int) -> CleanImage:
        """Draw a volume or a time lapse of shape (1, depth, side, side)."""
        rng = self.rng
        slice_width = SLICE_WIDTH if rng.random() < 0.75 else draw_log_uniform(rng, 0.6, 8)
        draw = self._draw_solids if rng.random() < 0.45 else self._draw_time_lapse
        return draw(depth, side)._replace(slice_width=slice_width)

    def _draw_solids(self, depth: int, side: int) -> CleanImage:
        """Draw a volume of textured three-dimensional blobs, sometimes with stars."""
        rng = self.rng
        shape = (depth, side, side)
        slice_spacing = rng.choice([1, 1, 1, 2, 4, 8])

        def draw_field(length: float) -> np.ndarray:
            lengths = (length / slice_spacing, length, length)
            return draw_random_field(rng, (depth + 4, side, side), lengths)[:depth]

        volume = np.full(shape, rng.uniform(5, 120))
        for _ in range(rng.integers(1, 4)):
            blobs = draw_field(draw_log_uniform(rng, 1.2, 8)) - rng.uniform(0, 1.2)
            coverage = np.clip(draw_log_uniform(rng, 1.5, 50) * blobs, 0, 1)
            grain = draw_log_uniform(rng, 0.3, 20) * draw_field(draw_log_uniform(rng, 0.5, 4))
            volume += coverage * (rng.uniform(0, 255) + grain - volume)
        volume += (rng.random() < 0.25) * microscopy.draw_stars(rng, shape)
        return CleanImage(np.float32(volume[None]), "solid")

    def _draw_time_lapse(self, depth: int, side: int) -> CleanImage:
        """Draw `depth` frames of an image that is static, or drifts and fades into another."""
        rng = self.rng
        shape = (depth, side, side)
        first = self.draw_image(side + 32, 1)
        second = self.draw_image(side + 32, 1, first.kind).image[0]
        is_moving = rng.random() < 0.75
        drift = [
            rng.normal() + draw_random_field(rng, shape[1:], 8) * rng.random() for _ in range(2)
        ]
        drift = is_moving * draw_log_uniform(rng, 0.05, 3) * np.array(drift)
        volume = []
        fade_rate = is_moving * draw_log_uniform(rng, 0.01, 1.5)
        median = np.median(second)
        for time in np.arange(depth) - depth // 2:
            fade_weight = np.sin(fade_rate * time) ** 2
            plane = (1 - fade_weight) * first.image[0] + fade_weight * second
            coordinates = np.indices(shape[1:]) + 16 + time * drift
            volume.append(ndimage.map_coordinates(plane, coordinates, order=1, mode="mirror"))
            if rng.random() < 0.05:  # a transient source, and a fluctuation of the illumination
                transients = microscopy.draw_stars(rng, shape[1:])
                volume[-1] += transients + rng.normal(0, 0.03 * abs(median))
        return CleanImage(np.float32(volume)[None], first.kind)

    def draw_series(self, length: int) -> CleanImage:
        """Draw a series of shape (1, length) by concatenating and stretching rows of an image."""
        source = self.draw_image(128, 1)
        rows = source.image[0, self.rng.integers(128, size=length // 128)].ravel()
        positions = np.arange(length) / draw_log_uniform(self.rng, 1, 12)
        return CleanImage(ndimage.map_coordinates(rows, [positions], order=1)[None], source.kind)
