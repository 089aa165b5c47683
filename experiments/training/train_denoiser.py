"""Train the network of `denoise`. This needs the extra `bench`.

    python -m experiments.training.train_denoiser OUTPUT_DIRECTORY [--minutes M] [--rate R] [--rare]

OUTPUT_DIRECTORY receives `weights.npy`, to be copied to jaxlpa/_estimators/denoise, and a
checkpoint from which the next run resumes. One worker per CPU core draws seeded examples and
computes gradients. Their order of arrival depends on the machine, so runs are not reproducible.

Weights comparable to the shipped ones take about 41,500 steps, or three hours on two cores. Train
in three runs that end near 31,400, 41,000 and 41,500 steps, the first with `--rare`, and average
the three `weights.npy` files. Each run ends with a decay of the learning rate.
"""

import argparse
import functools
import itertools
import math
import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent import futures
from multiprocessing.queues import Queue
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from experiments.training.batches import ExampleBuffer
from experiments.training.objective import compute_loss
from jaxlpa._estimators.denoise import network
from jaxlpa._estimators.denoise.model import KernelPredictionNetwork
from jaxlpa._execution.guards import SMALL
from jaxlpa._execution.jit import get_cpu_compiler_options

WEIGHT_DECAY = 0.08
WARMUP_STEPS = 100
CHANNEL_MIXING_PROBABILITY = 0.25  # that a batch has color images and volumes
BATCHES_PER_STEP = 2
CHECKPOINT_INTERVAL = 500  # in steps
MIN_MATRIX_SIZE = 8  # Adam updates the arrays that have a shorter side
WEIGHT_SHAPES = [shape for shape, _ in network.list_weights(KernelPredictionNetwork)]
WEIGHT_OFFSETS = np.cumsum(list(map(math.prod, WEIGHT_SHAPES)))[:-1]
_example_buffer: ExampleBuffer


def initialize_weights(rng: np.random.Generator) -> np.ndarray:
    """Draw the flat weight vector, each array with standard deviation gain / sqrt(fan-in)."""
    layout = network.list_weights(KernelPredictionNetwork)
    parts = (
        gain * rng.normal(size=shape) / math.sqrt(math.prod(shape[:-1])) for shape, gain in layout
    )
    return np.concatenate([part.ravel() for part in parts], dtype=np.float32)


def split_for_optimizer(vector: jax.Array) -> list[jax.Array]:
    """Split the flat `vector` into one array per parameter, for `optax.contrib.muon`.

    Muon (Jordan et al., 2024) updates the matrices. Narrow arrays are raveled, so that Adam updates
    them.
    """
    parts = jnp.split(vector, WEIGHT_OFFSETS)
    parts = [part.reshape(-1, shape[-1]) for part, shape in zip(parts, WEIGHT_SHAPES, strict=True)]
    return [part if min(part.shape) >= MIN_MATRIX_SIZE else part.ravel() for part in parts]


def initialize_worker(
    free_cores: Queue, seed: int, crop_size: int, plane_count: int, oversample_rare: bool
) -> None:
    """Pin this worker process to one of `free_cores`, and create its `ExampleBuffer`.

    With a single core, it is not slowed by threads that spin while they wait.
    """
    global _example_buffer
    core = free_cores.get()
    os.sched_setaffinity(0, [core])
    _example_buffer = ExampleBuffer(
        np.random.default_rng([seed, core]), crop_size, plane_count, oversample_rare
    )


@functools.cache
def compile_gradient() -> Callable:
    """Return the jitted gradient of `compute_loss`, with the loss terms as auxiliary output."""
    return jax.jit(
        jax.grad(compute_loss, has_aux=True), compiler_options=get_cpu_compiler_options()
    )


def compute_gradient(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the normalized gradient at `weights` on a new batch, and the loss terms."""
    batch = _example_buffer.draw_batch(_example_buffer.rng.random() < CHANNEL_MIXING_PROBABILITY)
    gradient, terms = map(np.asarray, compile_gradient()(weights, batch))
    # Normalize each array's gradient, so that no batch or layer dominates the update.
    parts = np.split(gradient * np.isfinite(gradient).all(), WEIGHT_OFFSETS)
    normalized = [part / (np.linalg.norm(part) + SMALL) for part in parts]
    return np.nan_to_num(np.concatenate(normalized)), terms


def train_network(options: argparse.Namespace) -> None:
    """Train for `options.minutes`, resuming from the checkpoint in `options.output_directory`."""
    start_time = time.monotonic()
    checkpoint = options.output_directory / "checkpoint.eqx"
    optimizer = optax.contrib.muon(1.0, adam_b2=0.99, consistent_rms=0.2)
    weights = initialize_weights(np.random.default_rng(0))
    initial_step = 0
    state = optimizer.init(split_for_optimizer(weights))
    if checkpoint.exists():
        initial_step, weights, state = eqx.tree_deserialise_leaves(
            checkpoint, (initial_step, weights, state)
        )

    @jax.jit
    def apply_update(
        weights: jax.Array, state: tuple, gradient: jax.Array, learning_rate: float
    ) -> tuple:
        updates, state = optimizer.update(
            split_for_optimizer(gradient), state, split_for_optimizer(weights)
        )
        update = jnp.concatenate([part.ravel() for part in updates])
        return weights + learning_rate * (update - WEIGHT_DECAY * weights), state

    context = multiprocessing.get_context("spawn")
    cores = os.sched_getaffinity(0)
    free_cores = context.Queue()
    for core in cores:
        free_cores.put(core)
    os.environ.update(OPENBLAS_NUM_THREADS="1", MALLOC_MMAP_MAX_="0")
    os.environ.update(MALLOC_TRIM_THRESHOLD_=str(2**32), MALLOC_ARENA_MAX="1")
    worker_arguments = free_cores, initial_step, options.side, options.planes, options.rare
    with futures.ProcessPoolExecutor(
        len(cores), context, initialize_worker, worker_arguments
    ) as pool:
        jobs = {pool.submit(compute_gradient, weights) for _ in range(len(cores) + 1)}
        recent_terms = []
        for run_step in itertools.count(1):
            gradient = 0
            for _ in range(BATCHES_PER_STEP):
                job = next(futures.as_completed(jobs))
                jobs.remove(job)
                jobs.add(pool.submit(compute_gradient, np.asarray(weights)))
                batch_gradient, batch_terms = job.result()
                gradient += batch_gradient
                recent_terms.append(batch_terms)
            remaining_fraction = 1 - (time.monotonic() - start_time) / (60 * options.minutes)
            learning_rate = options.rate * min(
                run_step / WARMUP_STEPS, 1, max(remaining_fraction, 0) / options.cooling
            )
            weights, state = apply_update(weights, state, gradient, learning_rate)
            if remaining_fraction <= 0 or run_step % CHECKPOINT_INTERVAL == 0:
                terms = np.nanmean(recent_terms, axis=0).round(3)
                recent_terms = []
                step = initial_step + run_step
                print(f"step {step}, {remaining_fraction * options.minutes:.1f} min left: {terms}")
                eqx.tree_serialise_leaves(checkpoint, (step, np.asarray(weights), state))
                np.save(options.output_directory / "weights.npy", weights)
            if remaining_fraction <= 0:
                break


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--minutes", type=float, default=120)
    parser.add_argument(
        "--cooling",
        type=float,
        default=0.7,
        help="the fraction of the run in which the learning rate decays to 0",
    )
    parser.add_argument("--rate", type=float, default=1.2e-3, help="the peak learning rate")
    # Batches whose size is a multiple of a memory page take twice as long.
    parser.add_argument(
        "--side", type=int, default=72, help="the crop size in pixels; a multiple of 8"
    )
    parser.add_argument("--planes", type=int, default=9, help="the planes per batch; at least 8")
    parser.add_argument(
        "--rare",
        action="store_true",
        help="renew examples more often, and oversample rare image kinds",
    )
    arguments = parser.parse_args()
    arguments.output_directory.mkdir(exist_ok=True)
    train_network(arguments)
