"""``jaxlpa denoise``."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import click

from .image_options import ImageJob, image_options, process_images
from .options import OUTPUT_FILE, check_plot_format, merge_settings, save_plot, settings_option

# For a larger image, only the denoised values are computed, and they are streamed to the output.
_MAX_FULL_FIT_VALUES = 2**22


class _CropSize(NamedTuple):
    """The size of a central crop: slices of a volume, and pixels per side."""

    depth: int
    side: int


_PLOT_CROP = _CropSize(depth=24, side=2048)
_DTYPE_CROP = _CropSize(depth=8, side=512)  # the sample from which the output dtype is chosen


@click.command(short_help="Remove noise and outliers from images.")
@image_options
@click.option(
    "--plot",
    type=OUTPUT_FILE,
    metavar="FILE",
    help="Plot the input, the result, the residuals and the bandwidths.",
)
@click.option("--stderr", metavar="FILE", help="Write the standard error of each output pixel.")
@click.option("--fill", is_flag=True, help="Inpaint the missing pixels.")
@click.option(
    "--spacing",
    metavar="Z,Y,X",
    callback=lambda _, __, text: text and _parse_spacing(text),
    help="The voxel spacing of a volume. Default: from the file's metadata.",
)
@click.option("--strength", type=float, help="Smoothing factor: above 1 smooths more.")
@click.option(
    "--leniency", type=float, help="Outlier threshold factor: above 1 rejects fewer pixels."
)
@settings_option
def denoise(plot: Path | None, stderr: str | None, settings: Path | None, **options: Any) -> None:
    """Remove noise and outliers from the image IN, and write OUT with the same metadata.

    IN is PNG, JPEG, TIFF, FITS, .npy or FILE.h5:/PATH. With several inputs or an input directory,
    OUT is a directory. OUT has the dtype of IN, or floating point if rounding would degrade the
    result.
    """
    import numpy as np

    from .._io.images import Location, open_output_image

    check_plot_format(plot)
    stderr_location = None if stderr is None else Location.parse(stderr)

    def denoise_image(job: ImageJob) -> str:
        import jaxlpa

        from .image_output import OutputWriter, build_output_template
        from .runtime import run_with_cpu_fallback

        image = job.image
        arguments = merge_settings("denoise", settings, options | job.arguments)
        if image.depth_spacing and len(arguments["axes"]) == 3 and not options["spacing"]:
            arguments["spacing"] = (image.depth_spacing, 1, 1)
        if plot is not None and len(image.non_channel_axes) < 2:
            raise ValueError(f"--plot requires an image, and {job.source} is 1-D; omit --plot.")
        build_output_template(job, job.dtype)  # validates the output before any computation
        stderr_pixels = None
        if stderr_location is not None:
            stderr_output = open_output_image(stderr_location, image.make_blank(np.float32))
            stderr_pixels = job.exit_stack.enter_context(stderr_output)
        full_index = tuple(slice(0, size) for size in image.shape)

        def run_denoise(**output_arguments: Any) -> tuple[Any, str]:
            return run_with_cpu_fallback(
                lambda: jaxlpa.denoise(image.pixels, progress=None, **output_arguments | arguments)
            )

        fit = None
        report = ""
        if stderr_location or math.prod(image.shape) <= _MAX_FULL_FIT_VALUES:
            fit, report = run_denoise(return_fit=True)
        dtype = job.dtype
        if not dtype:
            dtype, _ = run_with_cpu_fallback(lambda: _select_output_dtype(job, arguments, fit))
        value_dtype = np.result_type(image.dtype, np.float32)
        writer = OutputWriter(
            job, build_output_template(job, dtype), value_dtype, arguments["fill"]
        )
        writer.history.append("jaxlpa denoise")
        if fit is None:
            _, report = run_denoise(out=writer)
        else:
            writer[full_index] = np.asarray(fit.value)
        if stderr_pixels is not None and fit is not None:
            values, _ = _read_region(job, arguments, full_index)
            has_estimate = ~np.isnan(values) | arguments["fill"]
            stderr_pixels[full_index] = np.where(has_estimate, fit.stderr, np.nan)
        if plot is not None:
            save_plot(_plot_central_page(job, arguments, fit), plot, job.exit_stack)
        if fit is not None:
            scale = np.ma.median(np.ma.masked_invalid(fit.scale))
            report = f"noise scale {scale:.3g}, {fit.outliers.mean():.1%} outliers, {report}"
        if dtype != job.dtype:
            report += f"; as {dtype}, because rounding would degrade it (--dtype same rounds)"
        return report

    extra_outputs = {"--plot": plot and Location(plot), "--stderr": stderr_location}
    process_images(denoise_image, options, extra_outputs, [settings])


def _parse_spacing(text: str) -> float | tuple[float, ...]:
    """Parse the value of --spacing: one number, or several separated by commas."""
    try:
        spacing = list(map(float, text.split(",")))
    except ValueError:
        raise click.BadParameter(f"{text!r}; pass numbers, such as 4,1,1.") from None
    return tuple(spacing) if len(spacing) > 1 else spacing[0]


def _read_region(
    job: ImageJob, arguments: dict[str, Any], index: tuple[slice, ...]
) -> tuple[Any, Any]:
    """Return the input pixels at `index`, with NaN where missing, and their `scale` argument."""
    from .._api.images.chunks import ChunkReader

    reader = ChunkReader("IN", job.image.pixels, arguments.get("mask"), arguments.get("scale"))
    _, data = reader.read(index)
    return data.values, reader.noise_model or data.scale


def _crop_center(
    job: ImageJob, arguments: dict[str, Any], fit: Any, crop_size: _CropSize
) -> tuple[Any, Any]:
    """Return a central crop of the input and of `fit`. If `fit` is None, denoise the crop alone."""
    import jax
    import numpy as np

    import jaxlpa

    lengths = [crop_size.side] * len(job.image.shape)
    for axis in job.image.non_channel_axes[:-2]:
        lengths[axis] = crop_size.depth if axis in arguments["axes"] else 1
    slices = []
    for size, length in zip(job.image.shape, lengths, strict=True):
        start = max(size - length, 0) // 2
        slices.append(slice(start, start + length))
    index = tuple(slices)
    values, scale = _read_region(job, arguments, index)
    if fit is not None:
        return values, jax.tree.map(lambda array: np.asarray(array[index], float), fit)
    arguments = arguments | {"mask": None, "scale": scale, "return_fit": True}
    return values, jaxlpa.denoise(values, **arguments)


def _select_output_dtype(job: ImageJob, arguments: dict[str, Any], fit: Any) -> str | None:
    """Apply `select_float_dtype` to the full `fit`, or to a central crop if `fit` is None."""
    import numpy as np

    from .image_output import get_quantization_step, select_float_dtype

    if get_quantization_step(job.image) is None:
        return None
    if fit is None:
        values, fit = _crop_center(job, arguments, None, _DTYPE_CROP)
    else:
        values, _ = _read_region(job, arguments, (slice(None),) * len(job.image.shape))
    is_valid = np.isfinite(values) & np.isfinite(fit.value) & np.isfinite(fit.stderr)
    return select_float_dtype(job, fit.value[is_valid], fit.stderr[is_valid])


def _plot_central_page(job: ImageJob, arguments: dict[str, Any], fit: Any) -> Any:
    """Return a figure of the input and `fit` on a central crop of the middle page."""
    import jax
    import numpy as np

    from ..plot import denoising

    axes = job.image.non_channel_axes

    def select_middle_page(array: Any) -> np.ndarray:
        index = tuple(size // 2 for axis, size in enumerate(array.shape) if axis in axes[:-2])
        return np.moveaxis(array, axes, range(len(axes)))[index]

    crop = _crop_center(job, arguments, fit, _PLOT_CROP)
    return denoising(*jax.tree.map(select_middle_page, crop))
