"""``jaxlpa despike``."""

import math
from pathlib import Path
from typing import Any

import click

from .despike_table import despike_table, has_table_suffix
from .image_options import ImageJob, image_options, process_images
from .table_options import column_options, dialect_options

_TABLE_ONLY_OPTIONS = ("x_keys", "y_keys", "separator", "decimal", "date_format", "encoding")


@click.command(short_help="Replace only the outliers: hot pixels, cosmic rays, spikes.")
@image_options
@click.option("--outliers", metavar="FILE", help="Write a mask that is 255 at the replaced pixels.")
@click.option(
    "--threshold", type=float, help="The detection threshold, in local noise scales. Default: 5."
)
@click.option(
    "--psf-width",
    type=float,
    help="The width of the point spread function, in pixels. Default: estimated.",
)
@click.option(
    "--side",
    type=click.Choice(["both", "bright", "dark"]),
    help="The sign of the outliers to replace. Default: both.",
)
@column_options
@dialect_options
def despike(outliers: str | None, **options: Any) -> None:
    """Replace the outliers of the image or table IN. All other values in OUT are bit-identical.

    IN is PNG, JPEG, TIFF, FITS, .npy, FILE.h5:/PATH, or a text table such as CSV. With several
    images or an input directory, OUT is a directory.
    """
    if any(has_table_suffix(Path(path)) for path in options["paths"][:-1]):
        return _process_table(options | {"outliers": outliers})
    table_values = [options.pop(key) for key in _TABLE_ONLY_OPTIONS]
    if any(table_values):
        raise click.UsageError(
            "--x, --y, --separator, --decimal, --date-format and --encoding are for tables; "
            "omit them for an image."
        )

    from .._io.images import Location, infer_format, open_output_image

    mask_location = None if outliers is None else Location.parse(outliers)

    def despike_image(job: ImageJob) -> str:
        import jaxlpa

        from .image_output import OutputWriter, build_output_template
        from .runtime import run_with_cpu_fallback

        image = job.image
        for location in filter(None, (job.target, mask_location)):
            if infer_format(location.path) == "JPEG":
                raise ValueError(f"{location.path} is JPEG, which changes every pixel; use .png.")
        mask_pixels = None
        if mask_location is not None:
            mask_output = open_output_image(mask_location, image.make_blank("uint8"))
            mask_pixels = job.exit_stack.enter_context(mask_output)
        counter = _OutlierCounter(image.shape, mask_pixels)
        writer = OutputWriter(job, build_output_template(job, job.dtype), image.dtype)
        arguments = {key: value for key, value in options.items() if value is not None}
        arguments |= job.arguments | {"out": writer, "outliers_out": counter, "progress": None}
        _, timing = run_with_cpu_fallback(lambda: jaxlpa.despike(image.pixels, **arguments))
        if count := counter.total:
            writer.history.append(f"jaxlpa despike replaced {count} pixels")
        return f"replaced {count:,} pixels ({count / math.prod(image.shape):.2%}), {timing}"

    process_images(despike_image, options, {"--outliers": mask_location}, [])


def _process_table(options: dict[str, Any]) -> None:
    """Lock the output, despike the table that the command's `options` name, and print a report."""
    from .._io.files import lock_outputs

    paths = options.pop("paths")
    if len(paths) != 2:
        raise click.UsageError(f"Got {len(paths)} paths; pass one table as IN, and OUT.")
    source, target = map(Path, paths)
    with lock_outputs([target], [source], options["overwrite"]):
        report = despike_table(source, target, options)
    click.echo(f"Wrote {target}: {report}.")


class _OutlierCounter:
    """An `outliers_out` array that counts outliers, and writes them to `mask_pixels` if given."""

    def __init__(self, shape: tuple[int, ...], mask_pixels: Any) -> None:
        self.shape = shape
        self._mask_pixels = mask_pixels
        self._counts_by_chunk: dict[str, int] = {}  # a retry on the CPU writes a chunk again

    @property
    def total(self) -> int:
        return sum(self._counts_by_chunk.values())

    def __setitem__(self, index: tuple[slice, ...], is_outlier: Any) -> None:
        self._counts_by_chunk[str(index)] = int(is_outlier.sum())
        if self._mask_pixels is not None:
            self._mask_pixels[index] = 255 * is_outlier.astype("uint8")
