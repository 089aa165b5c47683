"""The options common to ``denoise`` and ``despike``, and the loop over their input files."""

import contextlib
import dataclasses
import decimal
import math
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from .errors import EXPECTED_ERRORS, print_error
from .options import combine_options, scale_option
from .overwrite import overwrite_option

if TYPE_CHECKING:
    from .._io.image_file import ImageFile, Index, LazyArray
    from .._io.images import Location

_DTYPES = ["same", "uint8", "int8", "uint16", "int16", "uint32", "int32", "float32", "float64"]
# The labels that observatories, astropy and NeXus use for each kind of noise map.
_NOISE_MAP_LABELS = {
    "--sigma": [
        *("err", "error", "errors", "sigma"),
        *("stddev", "stdev", "uncert", "stddevuncertainty"),
    ],
    "--variance": ["var", "variance", "variances", "varianceuncertainty"],
    "its inverse as --variance": ["ivar", "invvar", "inversevariance"],
}

image_options = combine_options(
    click.argument("paths", metavar="IN... OUT", nargs=-1),
    click.option("--volume", is_flag=True, help="Process a stack as one volume, not per frame."),
    click.option("--ext", metavar="NAME", help="The FITS extension. Default: SCI, or the first."),
    click.option("--channel-axis", type=int, help="The color axis of a .npy or HDF5 array."),
    click.option(
        "--mask", metavar="FILE", help="A file or extension that is nonzero at missing pixels."
    ),
    click.option(
        "--missing", metavar="VALUE", multiple=True, help="A value that marks missing data."
    ),
    click.option(
        "--sigma",
        metavar="FILE",
        help="A file or extension with the noise standard deviation of each pixel.",
    ),
    click.option(
        "--variance",
        metavar="FILE",
        help="A file or extension with the noise variance of each pixel.",
    ),
    scale_option,
    click.option("--gain", type=float, help="For Poisson noise: photons per data unit."),
    click.option("--read-noise", type=float, help="For Poisson noise: the read noise in photons."),
    click.option("--spike-width", type=int, help="The maximum outlier width, in pixels."),
    click.option(
        "--mosaic/--no-mosaic",
        default=None,
        help="Whether IN is a raw color filter (Bayer) mosaic. Default: detected.",
    ),
    click.option(
        "--dtype", type=click.Choice(_DTYPES), help="The dtype of OUT; same is the dtype of IN."
    ),
    overwrite_option,
)


class _InputOptions(NamedTuple):
    """The options that `process_images` handles itself instead of forwarding them."""

    volume: bool
    ext: str | None
    channel_axis: int | None
    mask: str | None
    missing: tuple[str, ...]
    sigma: str | None
    variance: str | None
    scale: float | None
    gain: float | None
    read_noise: float | None
    mosaic: bool | None
    dtype: str | None

    @property
    def is_poisson(self) -> bool:
        return self.gain is not None or self.read_noise is not None

    @property
    def auxiliary_inputs(self) -> dict[str, str]:
        """The values of --mask, --sigma and --variance that were passed, keyed by option."""
        values = {"--mask": self.mask, "--sigma": self.sigma, "--variance": self.variance}
        return {option: value for option, value in values.items() if value is not None}


class ImageJob(NamedTuple):
    """One image to process."""

    source: Path
    target: Location
    image: ImageFile
    sentinel_values: tuple[float, ...]
    """Values that are not measurements or the file's nodata: --missing and reserved levels."""
    dtype: str | None
    """The value of --dtype."""
    arguments: dict[str, Any]
    """Keyword arguments for `denoise` or `despike`: the axes, the mask and the scale."""
    exit_stack: contextlib.ExitStack
    """Outputs entered here are committed only after the whole job succeeds."""


def process_images(
    run_job: Callable[[ImageJob], str],
    options: dict[str, Any],
    extra_outputs: dict[str, Location | None],
    extra_inputs: list[Path | None],
) -> None:
    """Call `run_job` for each input, and print its report. A failed file does not stop the batch.

    Removes the keys that it handles from `options`. `extra_outputs` is keyed by option name.
    `extra_inputs` are protected from overwriting, like the images.
    """
    from tqdm import tqdm

    from .._io.files import Journal, check_outputs, lock_outputs
    from .._io.images import Location, check_output_absent

    tqdm.set_lock(threading.RLock())  # the default lock starts a process that outlives a kill
    pairs, output_directory = _pair_inputs_with_outputs(options.pop("paths"))
    overwrite = options.pop("overwrite")
    settings = (click.get_current_context().command.name, sorted(options.items()))
    input_options = _InputOptions(*(options.pop(key) for key in _InputOptions._fields))
    scales = (input_options.sigma, input_options.variance, input_options.scale)
    if input_options.is_poisson + sum(scale is not None for scale in scales) > 1:
        raise click.UsageError(
            "Pass only one of --sigma, --variance, --scale, and --gain or --read-noise."
        )
    for option, location in extra_outputs.items():
        if location is not None and len(pairs) > 1:
            raise click.UsageError(f"{option} requires a single IN, got {len(pairs)}; omit it.")
    extra_targets = list(filter(None, extra_outputs.values()))
    auxiliary_inputs = filter(None, input_options.auxiliary_inputs.values())
    common_inputs = extra_inputs + [Location.parse(text).path for text in auxiliary_inputs]
    inputs = [source.path for source, _ in pairs] + common_inputs
    outputs = [target.path for _, target in pairs] + [target.path for target in extra_targets]
    check_outputs(outputs, inputs, output_directory, overwrite=True)
    journal = output_directory and Journal(output_directory, settings, common_inputs)

    def process_file(source: Location, target: Location) -> str:
        can_skip = not (overwrite or extra_targets)
        if journal and can_skip and journal.has_entry(source.path, source.member, target.path):
            return f"Kept {target.path}: it is up to date."
        paths = [location.path for location in (target, *extra_targets)]
        with lock_outputs(paths, overwrite=True), contextlib.ExitStack() as exit_stack:
            job = _open_job(source, target, exit_stack, input_options)
            check_outputs(paths, job.image.source_files, overwrite=True)  # the targets of links
            if not overwrite:
                check_output_absent(target, job.image)
                for location in extra_targets:
                    check_output_absent(location, job.image.make_blank(float))
            report = run_job(job)
        if journal:
            journal.add_entry(source.path, source.member, target.path)
        return f"Wrote {target.path}: {report}."

    failure_count = 0
    with _ensure_directory(output_directory):
        for source, target in tqdm(
            pairs, unit=" files", disable=len(pairs) < 2 or None, leave=False
        ):
            try:
                tqdm.write(process_file(source, target))
            except EXPECTED_ERRORS as error:
                if len(pairs) == 1:
                    raise
                failure_count += 1
                print_error(error, source.path)
    if failure_count == len(pairs):
        raise ValueError(f"all {failure_count} files failed, and nothing was written.")
    if failure_count:
        raise ValueError(f"{failure_count} of {len(pairs)} files failed; the others were written.")


@contextlib.contextmanager
def _ensure_directory(directory: Path | None) -> Iterator[None]:
    """Create `directory` if it does not exist, and then remove it on exit if it is empty."""
    new_directory = directory if directory and not directory.exists() else None
    if new_directory:
        new_directory.mkdir(exist_ok=True)
    try:
        yield
    finally:
        if new_directory and not any(new_directory.iterdir()):
            new_directory.rmdir()


def _pair_inputs_with_outputs(
    paths: tuple[str, ...],
) -> tuple[list[tuple[Location, Location]], Path | None]:
    """Expand `paths` (IN... OUT) to (source, target) pairs. Also return OUT if a directory."""
    from .._io.images import Location, infer_format

    if len(paths) < 2:
        raise click.UsageError("Pass both IN and OUT.")
    *inputs, target = map(Location.parse, paths)
    sources = []
    for source in inputs:
        if not source.path.is_dir():
            sources.append(source)
            continue
        files = [
            path
            for path in sorted(source.path.iterdir())
            if infer_format(path) and not path.name.startswith(".")
        ]
        if not files:
            raise ValueError(f"{source.path} contains no image; pass another directory.")
        sources += map(Location, files)
    if sources == inputs[:1] and not (target.path.is_dir() or paths[-1].endswith("/")):
        return [(sources[0], target)], None
    if not target.path.is_dir() and (target.path.exists() or infer_format(target.path)):
        raise click.UsageError(f"OUT is the file {paths[-1]}; pass a directory for several inputs.")
    targets = (Location(target.path / source.path.name.removesuffix(".gz")) for source in sources)
    return list(zip(sources, targets, strict=True)), target.path


def _open_job(
    source: Location, target: Location, exit_stack: contextlib.ExitStack, options: _InputOptions
) -> ImageJob:
    """Open the image `source` with its mask and noise map, and build the estimator's arguments."""
    import numpy as np

    from .._io.image_file import LazyArray
    from .._io.images import read_image

    image = read_image(source._replace(member=source.member or options.ext), exit_stack)
    image = _set_channel_axis(source.path, image, options.channel_axis, options.volume)
    axes = image.non_channel_axes[-2:]
    if options.volume:
        axes = [_find_depth_axis(source.path, image), *axes]
    source_files = list(image.source_files)
    auxiliary_images = {}
    for option, text in options.auxiliary_inputs.items():
        auxiliary_images[option] = _read_auxiliary(option, text, source.path, image, exit_stack)
        source_files += auxiliary_images[option].source_files
    missing_values = _parse_missing_values(options.missing, image)
    mask_image = auxiliary_images.get("--mask")

    def read_mask(index: Index) -> Any:
        values = np.asarray(image.pixels[index])
        is_sentinel = np.isin(values, np.array(missing_values, image.dtype))
        is_missing = image.find_missing(index, values) | is_sentinel
        return is_missing if mask_image is None else is_missing | (mask_image.pixels[index] != 0)

    scale: Any = options.scale
    if noise_map := auxiliary_images.get("--sigma") or auxiliary_images.get("--variance"):
        scale = _to_standard_deviations(noise_map, is_variance=options.variance is not None)
    if options.is_poisson:
        import jaxlpa

        scale = jaxlpa.Poisson(1 if options.gain is None else options.gain, options.read_noise or 0)
    has_mask = image.declares_missing or missing_values or mask_image
    return ImageJob(
        source.path,
        target,
        dataclasses.replace(image, source_files=tuple(source_files)),
        sentinel_values=missing_values + image.reserved_levels,
        dtype=options.dtype,
        arguments={
            "axes": axes,
            "channel_axis": image.channel_axis,
            "scale": scale,
            "mosaic": image.mosaic if options.mosaic is None else options.mosaic,
            "mask": LazyArray(image.shape, np.dtype(bool), read_mask) if has_mask else None,
        },
        exit_stack=exit_stack,
    )


def _find_depth_axis(path: Path, image: ImageFile) -> int:
    """Return the page axis of `image` that is labeled Z, or else its only page axis."""
    page_axes = image.non_channel_axes[:-2]
    if len(page_axes) != 1 and "Z" not in image.page_axes:
        raise ValueError(
            f"--volume requires one depth axis, but {path} has shape {image.shape}; omit --volume."
        )
    return page_axes[max(image.page_axes.find("Z"), 0)]


def _parse_missing_values(tokens: tuple[str, ...], image: ImageFile) -> tuple[float, ...]:
    """Parse `tokens`, the values of --missing, in the dtype of `image`. NaN is ignored."""
    from .._io.image_file import select_representable

    listed = ", ".join(tokens)
    try:
        numbers = [number for number in map(decimal.Decimal, tokens) if not number.is_nan()]
    except decimal.InvalidOperation:
        raise ValueError(f"--missing is {listed}; for an image, pass a number.") from None
    values = select_representable(image.dtype, numbers)
    if len(values) < len(numbers):
        raise ValueError(f"--missing is {listed}; pass a value that {image.dtype} can represent.")
    return values


def _set_channel_axis(path: Path, image: ImageFile, axis: int | None, volume: bool) -> ImageFile:
    """Validate `image`, and apply --channel-axis (`axis`), which .npy and HDF5 do not record."""
    shape = image.shape
    ndim = len(shape)
    is_plain_array = set(image.format_metadata) <= {"HDF5"}
    if image.dtype.kind == "b":
        raise ValueError(f"{path} is a binary image; pass an image with gray levels.")
    if axis is None:
        if is_plain_array and not volume and ndim > 2 and shape[-1] in (3, 4):
            raise ValueError(
                f"{path} has shape {shape}, like a color image; pass --channel-axis -1."
            )
        return image
    if not (is_plain_array and ndim > 1 and -ndim <= axis < ndim):
        raise ValueError(f"--channel-axis {axis} is not an axis of a .npy or HDF5 array; omit it.")
    return dataclasses.replace(image, channel_axis=axis % ndim - ndim)


def _read_auxiliary(
    option: str, text: str, source: Path, image: ImageFile, exit_stack: contextlib.ExitStack
) -> ImageFile:
    """Read the mask or noise map `text` of `option`: a file, or a member of the file `source`.

    It has the shape of `image`, or that of one page and is then broadcast.
    """
    import numpy as np

    from .._io.images import Location, read_image

    location = Location.parse(text)
    if not location.path.is_file() and {"FITS", "HDF5"} & set(image.format_metadata):
        location = Location(source, text)
    auxiliary = read_image(location, exit_stack, image)
    for expected_option, labels in _NOISE_MAP_LABELS.items():
        is_other_kind = option in _NOISE_MAP_LABELS and option != expected_option
        if is_other_kind and auxiliary.label.lower() in labels:
            raise ValueError(
                f"{option} {text} is labeled {auxiliary.label}; pass {expected_option} instead."
            )
    if auxiliary.shape == image.shape:
        return auxiliary
    pixels = auxiliary.pixels
    if auxiliary.page_count == 1 and auxiliary.channel_count > 1:
        samples = pixels[()]
        if (samples == samples[..., :1]).all():  # a gray image that was saved in color
            pixels = samples[..., 0]
    spatial_axes = image.non_channel_axes[-2:]
    page_shape = tuple(image.shape[axis] for axis in spatial_axes)
    ends_with_page = tuple(pixels.shape[-len(page_shape) :]) == page_shape
    if not ends_with_page or math.prod(pixels.shape) != math.prod(page_shape):
        raise ValueError(
            f"{option} has shape {pixels.shape} and IN has shape {image.shape}; "
            "pass an image with the shape of IN or of one page."
        )
    shape = [size if axis in spatial_axes else 1 for axis, size in enumerate(image.shape)]
    pixels = np.broadcast_to(pixels[()].reshape(shape), image.shape)
    return dataclasses.replace(auxiliary, pixels=pixels, alpha=None, mask=None)


def _to_standard_deviations(noise_map: ImageFile, is_variance: bool) -> LazyArray:
    """Convert `noise_map` lazily to standard deviations, with NaN where missing or invalid."""
    import numpy as np

    from .._io.image_file import LazyArray

    def read_deviations(index: Index) -> Any:
        values = np.asarray(noise_map.pixels[index])
        is_valid = np.isfinite(values) & (values >= 0) & ~noise_map.find_missing(index, values)
        return np.where(is_valid, values.astype(float), np.nan) ** (0.5 if is_variance else 1)

    return LazyArray(noise_map.shape, np.dtype(float), read_deviations)
