"""Train a network through `smooth`, and compare it with one that has a least-squares smoother.

    python -m experiments.examples.network [OUTPUT_PATH]

A sensor has an unknown, saturating response and heavy-tailed noise. The network maps each reading
to a level, a `SmoothingLayer` smooths the levels, and both are trained on the final error.
"""

import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

import jaxlpa

TIMES = np.linspace(0, 1, 200)
STEP_COUNT = 500
BATCH_SIZE = 8


def draw_examples(rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Draw readings with 15% outliers, and the true levels, both of shape (count, 200)."""
    phases = 2 * np.pi * (rng.uniform(0.5, 3, (count, 3, 1)) * TIMES + rng.random((count, 3, 1)))
    levels = 0.5 * np.sin(phases).sum(axis=1)
    readings = np.tanh(0.8 * levels + 0.3) + 0.02 * rng.standard_cauchy(levels.shape)
    is_outlier = rng.random(levels.shape) < 0.15
    return np.where(is_outlier, rng.uniform(-1, 1, levels.shape), readings), levels


class Model(eqx.Module):
    """A pointwise residual network followed by a smoother with a trainable bandwidth."""

    network: eqx.nn.MLP
    smoother: jaxlpa.SmoothingLayer

    def __init__(self, contrast: jaxlpa.Contrast) -> None:
        self.network = eqx.nn.MLP("scalar", "scalar", 16, 2, jax.nn.silu, key=jax.random.key(0))
        self.smoother = jaxlpa.SmoothingLayer(0.1, degree=1, contrast=contrast, max_neighbors=48)

    def __call__(self, readings: jax.Array) -> jax.Array:
        """Estimate the level at each of `TIMES` from one series of `readings`."""
        readings = jnp.clip(readings, -1.5, 1.5)
        return self.smoother(TIMES, readings + jax.vmap(self.network)(2 * readings))


def train_model(model: Model, rng: np.random.Generator) -> tuple[Model, list[float]]:
    """Minimize the mean absolute error of `model` with Adam. Return it and each step's error."""
    optimizer = optax.adam(optax.cosine_decay_schedule(0.02, STEP_COUNT))

    @eqx.filter_jit
    def apply_training_step(
        model: Model, state: optax.OptState, readings: jax.Array, levels: jax.Array
    ) -> tuple:
        error, gradient = eqx.filter_value_and_grad(
            lambda model: jnp.mean(jnp.abs(jax.vmap(model)(readings) - levels))
        )(model)
        updates, state = optimizer.update(gradient, state)
        return eqx.apply_updates(model, updates), state, error

    state = optimizer.init(eqx.filter(model, eqx.is_array))
    errors = []
    for _ in range(STEP_COUNT):
        model, state, error = apply_training_step(model, state, *draw_examples(rng, BATCH_SIZE))
        errors.append(float(error))
    return model, errors


def main(output_path: str) -> None:
    """Train both models, and save a figure of their errors and fits to `output_path`."""
    figure = Figure((10, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(2, 3))
    readings, levels = draw_examples(np.random.default_rng(1), 100)
    right.plot(TIMES, readings[0], ".", color="0.7", label="readings")
    right.plot(TIMES, levels[0], "k:", label="true level")
    for name, contrast, color in (
        ("Huber", jaxlpa.Huber(), "C2"),
        ("least squares", jaxlpa.Squared(), "C3"),
    ):
        model, errors = train_model(Model(contrast), np.random.default_rng(0))
        results = eqx.filter_jit(lambda model: jax.vmap(model)(readings))(model)
        error = np.abs(results - levels).mean()
        print(f"{name}: test error {error:.3f}, bandwidth {model.smoother.bandwidth:.3f}")
        left.semilogy(errors, color, linewidth=0.7, label=f"{name}: {error:.3f} on new data")
        right.plot(TIMES, results[0], color, label=name)
    left.set(xlabel="step", title="Mean absolute error in training")
    right.set(xlabel="time", ylim=(-1.8, 1.8), title="A new series")
    left.legend()
    right.legend(ncols=4, loc="lower center", fontsize="small")
    figure.savefig(output_path, dpi=90)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "network.png")
