"""The forward pass of the denoiser's training, compared with `denoise`."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from references import draw_shapes_image

from jaxlpa import denoise
from jaxlpa._estimators.denoise import network


@pytest.mark.parametrize("channel_count", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_training_forward_pass_matches_denoise(channel_count, rng, monkeypatch):
    from experiments.data import corruption
    from experiments.data.clean_images import CleanImage
    from experiments.training import objective, training_examples

    chunks = []
    prepare_network_inputs = training_examples.prepare_network_inputs

    def record_chunk(chunk, *arguments):
        chunks.append(chunk)
        return prepare_network_inputs(chunk, *arguments)

    monkeypatch.setattr(training_examples, "prepare_network_inputs", record_chunk)
    clean = np.float32([draw_shapes_image(72)] * channel_count)
    noisy_image = corruption.add_student_noise(rng, clean, 8)
    example = training_examples._build_example(rng, CleanImage(clean, "drawing"), noisy_image, "")
    batch = jax.tree.map(lambda array: np.float32(array)[None], example)
    if channel_count == 1:
        batch = batch._replace(mixing_matrix=None)
    fit, _ = jax.jit(objective.denoise_batch)(network.load_weights(np.dtype("f4")), batch)
    (chunk,) = chunks
    expected = denoise(chunk.raw, channel_axis=0, scale=chunk.data.scale, fill=True)
    assert_allclose(chunk.normalization.denormalize(np.asarray(fit.value))[0], expected, atol=0.02)
