"""The manual's PyTorch example. It runs only if PyTorch is installed."""

import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from references import draw_shapes_image

import jaxlpa

torch = pytest.importorskip("torch")


@pytest.mark.slow
def test_pytorch_example_returns_values_and_gradients(rng):
    page = (Path(__file__).parents[1] / "docs" / "autodiff.md").read_text()
    example_globals = {}
    exec(re.search(r"## From PyTorch.*?```python(.*?)```", page, re.DOTALL)[1], example_globals)
    noisy = np.float32(draw_shapes_image(32) + 5 * rng.standard_cauchy((32, 32)))
    gain, offset = (torch.tensor(value, requires_grad=True) for value in (1.0, 0.0))
    result = example_globals["denoise"](gain * torch.from_numpy(noisy) + offset)
    result.mean().backward()
    assert_allclose(result.detach(), jaxlpa.denoise(noisy), atol=0.05)
    # The estimator is equivariant to a scaling and a shift of the data.
    assert_allclose([gain.grad, offset.grad], [result.mean().item(), 1], rtol=1e-3)
