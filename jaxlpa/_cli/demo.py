"""``jaxlpa demo``."""

import contextlib
import sys
from pathlib import Path

import click

from .options import save_plot
from .overwrite import overwrite_option

_NOISE_SCALE = 10  # of the Cauchy distribution, in 8-bit gray levels


@click.command(short_help="Recover a photograph from Cauchy noise.")
@click.option(
    "--out",
    "output_directory",
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    default="jaxlpa-demo",
    show_default=True,
    help="The output directory for the images.",
)
@overwrite_option
def demo(output_directory: Path, overwrite: bool) -> None:
    """Add Cauchy noise to a sample photograph from matplotlib, and denoise it."""
    import numpy as np
    from matplotlib import cbook

    import jaxlpa

    from .._data.inputs import cast_saturating
    from .._io.files import lock_outputs
    from .._io.images import Location, open_output_image, read_image
    from ..plot import denoising
    from .runtime import run_with_cpu_fallback

    output_directory.mkdir(parents=True, exist_ok=True)
    source = Path(str(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)))
    outputs = [output_directory / f"{name}.png" for name in ("noisy", "denoised", "demo")]
    noisy_path, denoised_path, plot_path = outputs
    psnrs = []
    with lock_outputs(outputs, overwrite=overwrite), contextlib.ExitStack() as exit_stack:
        clean = read_image(Location(source), exit_stack)
        noisy = clean.pixels + _NOISE_SCALE * np.random.default_rng(0).standard_cauchy(clean.shape)
        fit, timing = run_with_cpu_fallback(
            lambda: jaxlpa.denoise(noisy, channel_axis=-1, return_fit=True)
        )
        for path, values in ((noisy_path, noisy), (denoised_path, fit.value)):
            output = open_output_image(Location(path), clean.make_blank(clean.dtype))
            pixels = exit_stack.enter_context(output)
            pixels[...] = cast_saturating(values, clean.dtype)
            mean_squared_error = np.mean((pixels - clean.pixels.astype(float)) ** 2)
            psnrs.append(10 * np.log10(255**2 / mean_squared_error))
        save_plot(denoising(noisy, fit), plot_path, exit_stack)
    noisy_psnr, denoised_psnr = psnrs
    click.echo(
        f"PSNR rose from {noisy_psnr:.1f} to {denoised_psnr:.1f} dB, {timing} with compilation."
    )
    click.echo(f"See {plot_path}")
    if sys.stdout.isatty():
        click.launch(str(plot_path))
