"""Recover the shift between two spectra with spikes, by gradient descent through `smooth`.

python -m experiments.examples.shift [OUTPUT_PATH]
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

import jaxlpa

TRUE_SHIFT = 1.73
WAVELENGTHS = np.linspace(500, 600, 800)
GRID = np.linspace(510, 590, 400)
STEP_COUNT = 150


def draw_spectrum(rng: np.random.Generator, shift: float) -> np.ndarray:
    """Draw four spectral lines displaced by `shift`, with Gaussian noise and 4% spikes."""
    offsets = WAVELENGTHS[:, None] - shift - np.array([522, 541, 553, 578])
    lines = np.exp(-((offsets / np.array([2.5, 2, 3.5, 2.5])) ** 2)) @ np.array([1, 0.6, 0.8, 0.5])
    rays = (rng.random(len(lines)) < 0.04) * rng.exponential(8, len(lines))
    return lines + 0.04 * rng.standard_normal(len(lines)) + rays


def main(output_path: str) -> None:
    """Estimate the shift with a robust and a least-squares fit, and plot both to `output_path`."""
    rng = np.random.default_rng(0)
    first = draw_spectrum(rng, 0)
    second = draw_spectrum(rng, TRUE_SHIFT)
    figure = Figure((10, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(3, 2))
    left.plot(WAVELENGTHS, np.c_[first, second], linewidth=0.6)
    left.set(
        xlabel="wavelength (nm)", ylim=(-0.3, 2.5), title="Two spectra; the spikes go far higher"
    )

    for name, options, color in (
        ("robust", {}, "C2"),
        ("least squares", {"contrast": jaxlpa.Squared(), "scale": 1}, "C3"),
    ):
        options |= {"bandwidth": 3.0, "max_neighbors": 32}
        reference = jaxlpa.smooth(WAVELENGTHS, first, GRID, **options).value

        @jax.jit
        @jax.value_and_grad
        def compute_loss_and_gradient(
            shift: jax.Array, reference: np.ndarray = reference, options: dict = options
        ) -> jax.Array:
            shifted = jaxlpa.smooth(WAVELENGTHS, second, GRID + shift, **options).value
            return jnp.mean((shifted - reference) ** 2)

        optimizer = optax.adam(optax.cosine_decay_schedule(0.1, STEP_COUNT))
        shift = jnp.float32(0)
        state = optimizer.init(shift)
        for _ in range(STEP_COUNT):
            _, gradient = compute_loss_and_gradient(shift)
            update, state = optimizer.update(gradient, state)
            shift += update
        print(f"{name}: shift {shift:.3f} nm, truth {TRUE_SHIFT}")
        shifts = np.linspace(-3, 6, 120, dtype=np.float32)
        right.semilogy(
            shifts,
            [compute_loss_and_gradient(trial_shift)[0] for trial_shift in shifts],
            color,
            label=f"{name}: {shift:.2f}",
        )
        right.plot(shift, compute_loss_and_gradient(shift)[0], "o", color=color)
    right.axvline(TRUE_SHIFT, color="0.5", linestyle=":", label=f"truth: {TRUE_SHIFT}")
    right.set(xlabel="shift (nm)", title="Mismatch of the smoothed spectra")
    right.legend(fontsize="x-small", loc="lower left")
    figure.savefig(output_path, dpi=90)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "shift.png")
