"""Converting estimates to the pixels of an output file: their dtype and missing-value markers."""

import dataclasses
from typing import Any

import numpy as np

from .._data.inputs import cast_saturating
from .._io.image_file import ImageFile, Index, select_representable
from .._io.images import (
    check_output_format,
    find_unsupported_feature,
    infer_format,
    open_output_image,
)
from .._io.tiff_output import can_promote_to_float
from .image_options import ImageJob

_MAX_ROUNDING_BIAS = 0.05  # the relative change in total intensity that rounding may cause


def build_output_template(job: ImageJob, dtype: str | None) -> ImageFile:
    """Return `job.image` with the output `dtype` and missing-value markers, or raise ValueError.

    Floating-point output marks missing pixels with NaN in FITS and after a change of format.
    """
    image = job.image
    template = dataclasses.replace(image, history=[])
    if dtype not in (None, "same"):
        pixels = image.make_blank(dtype).pixels
        template = dataclasses.replace(template, pixels=pixels, quantization_step=None)
    file_format = infer_format(job.target.path, image)
    changes_format = file_format not in image.format_metadata
    if template.dtype.kind == "f" and (file_format == "FITS" or changes_format):
        template = dataclasses.replace(template, nodata=(), valid_range=None, mask=None)
    nodata = select_representable(template.dtype, template.nodata)
    if len(nodata) < len(template.nodata):
        raise ValueError(
            f"{job.source} marks missing pixels with {template.nodata[0]}, which {dtype} cannot "
            "represent; pass another --dtype."
        )
    template = dataclasses.replace(template, nodata=nodata)
    check_output_format(job.target.path, template)
    return template


def get_quantization_step(image: ImageFile) -> float | None:
    """Return the spacing of the values that the file of `image` can store, or None for floats."""
    return 1 if image.dtype.kind in "iu" else image.quantization_step


def select_float_dtype(job: ImageJob, values: np.ndarray, stderr: np.ndarray) -> str | None:
    """Return a float dtype if rounding would degrade the result, or None to keep the input dtype.

    `values` and `stderr` are a sample of the result. Rounding degrades it if it biases the total
    intensity, or if the median standard error is below the quantization step.
    """
    image = job.image
    step = get_quantization_step(image)
    if step is None:
        return None
    levels = np.asarray(values, float) / step
    bias = abs(np.sum(np.rint(levels) - levels)) / max(np.abs(levels).sum(), 1)
    is_biased = bias > _MAX_ROUNDING_BIAS
    loses_precision = stderr.size == 0 or np.median(stderr) < step
    float_dtype = np.result_type(image.dtype, np.float32)
    float_image = dataclasses.replace(image, pixels=image.make_blank(float_dtype).pixels)
    file_format = infer_format(job.target.path, image)
    if find_unsupported_feature(file_format, float_image):
        if is_biased:
            raise ValueError(
                f"rounding to {image.dtype} would change the total of {job.source} by {bias:.0%}; "
                "write floats to .tif, .fits or .npy, or pass --dtype same."
            )
        return None
    if is_biased or (loses_precision and (file_format != "TIFF" or can_promote_to_float(image))):
        return float_dtype.name
    return None


class OutputWriter:
    """The `out` argument of `denoise` and `despike`: it writes values of `dtype` to `job.target`.

    `template` comes from `build_output_template`. With `fill`, estimates replace missing pixels.
    """

    def __init__(self, job: ImageJob, template: ImageFile, dtype: Any, fill: bool = False) -> None:
        if template.mask is not None:
            template = dataclasses.replace(template, mask=template.mask.copy())
        self.shape = template.shape
        self.dtype = np.dtype(dtype)
        self.history = template.history
        self._job = job
        self._template = template
        self._fill = fill
        self._pixels = job.exit_stack.enter_context(open_output_image(job.target, template))

    def __setitem__(self, index: Index, values: np.ndarray) -> None:
        """Write `values` at `index`, preserving the input's missing and reserved pixels."""
        image = self._job.image
        template = self._template
        original = np.asarray(image.pixels[index])
        is_integer_output = template.dtype.kind != "f"
        is_nan = np.isnan(values)
        # A missing pixel is preserved unless `fill` is set and it has an estimate.
        is_missing = image.find_missing(index, original) & (is_nan | (not self._fill))
        is_missing = is_missing | image.find_transparent(index)
        is_sentinel = np.isin(original, np.array(self._job.sentinel_values, image.dtype))
        is_reserved = np.isin(original, template.reserved_levels)
        is_preserved = is_missing | (is_nan & (is_sentinel | is_integer_output)) | is_reserved
        pixels = self._cast_to_output(values, ~is_preserved)
        if is_preserved.any():
            pixels = np.where(is_preserved, self._cast_to_output(original, is_preserved), pixels)
        if image.declares_missing and not (is_integer_output or template.declares_missing):
            pixels = np.where(is_missing, np.nan, pixels)
        if template.mask is not None:
            is_masked = is_missing.all(-1) if template.channel_axis else is_missing
            template.mask[index[: template.mask.ndim]] &= is_masked
        sentinels = (*template.nodata, *self._job.sentinel_values)
        if sentinels := select_representable(template.dtype, sentinels):
            is_adjustable = ~(is_preserved | (np.isnan(original) & is_nan))
            pixels = _avoid_sentinels(pixels, sentinels, original, is_adjustable)
        self._pixels[index] = pixels

    def _cast_to_output(self, values: np.ndarray, is_used: np.ndarray) -> Any:
        """Cast `values` to the output dtype. In integers, NaN becomes the nodata value.

        Raises ValueError if there is no nodata value and a NaN occurs where `is_used`.
        """
        template = self._template
        if template.dtype.kind != "f" and (is_nan := np.isnan(values)).any():
            if (is_nan & is_used).any() and not template.nodata:
                raise ValueError(
                    f"{self._job.source} has NaN pixels, which {template.dtype} cannot represent; "
                    "pass another --dtype."
                )
            values = np.where(is_nan, template.nodata[0] if template.nodata else 0, values)
        return cast_saturating(values, template.dtype)


def _avoid_sentinels(
    pixels: np.ndarray, sentinels: tuple, original: np.ndarray, is_adjustable: np.ndarray
) -> np.ndarray:
    """Move `pixels` that equal one of `sentinels` to the adjacent value toward `original`.

    Only pixels where `is_adjustable`, and which differ from `original`, are moved.
    """
    dtype = pixels.dtype
    is_adjustable = is_adjustable & (pixels != original)
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    increases = ((original > pixels) & (pixels < limits.max)) | (pixels == limits.min)
    for _ in sentinels:  # the adjacent value may be another sentinel
        collides = is_adjustable & np.isin(pixels, np.array(sentinels, dtype))
        if not collides.any():
            break
        if dtype.kind == "f":
            adjacent = np.nextafter(pixels, np.where(increases, limits.max, limits.min))
        else:
            adjacent = np.where(increases, pixels + 1, pixels - 1)
        pixels = np.where(collides, adjacent, pixels)
    return pixels
