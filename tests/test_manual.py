"""The examples and the links of the README and of docs/."""

import re
import runpy
import shutil
from pathlib import Path

import equinox as eqx
import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pandas
import pytest
import tifffile
from astropy.io import fits
from references import draw_shapes_image

import jaxlpa

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def find_code_blocks(page, language):
    """Return the fenced code blocks of `language` in `page`."""
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text("utf-8"), re.DOTALL)


def build_example_globals(rng):
    """Return the variables that the examples use without defining them."""
    x = np.linspace(0, 1, 200)
    y, clean = np.sin(6 * x) + 0.1 * rng.standard_cauchy(200), draw_shapes_image()
    image, stack = (clean + 5 * rng.standard_t(3, shape) for shape in ((64, 64), (8, 64, 64)))
    design = np.c_[np.ones(200), x]
    return (
        dict.fromkeys(["image", "gray", "frame", "noisy"], image)
        | dict.fromkeys(["stack", "frames", "volume"], stack)
        | {"x": x, "y": y, "spectrum": y, "target": np.sin(6 * x), "at": x[::9], "grid": x[::9]}
        | {"clean": clean, "rgb": stack[:3].T, "dead_pixels": image > 220, "bias": 5}
        | {"table": np.c_[y, -y], "positions": rng.random((200, 2)), "height": y}
        | {"design": design, "designs": np.stack([design] * 2), "ys": np.stack([y, -y])}
        | {"series": pandas.Series(y, x)}
        | {"thresholds": np.full((3, 1), 0.1)}
        | {"np": np, "jax": jax, "jnp": jnp, "eqx": eqx, "jaxlpa": jaxlpa}
        | {"h5py": h5py, "pandas": pandas}
    )


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[] if page == "README.md" else pytest.mark.slow)
        for page in PAGES
        if find_code_blocks(page, "python")
    ],
)
def test_python_examples_run(page, rng, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example_globals = build_example_globals(rng)
    with h5py.File("scan.h5", "w") as scan:
        scan["exchange/data"] = example_globals["stack"]
    for block in find_code_blocks(page, "python"):
        if "import torch" not in block:  # test_torch.py runs that one
            namespace = dict(example_globals)
            exec(block, namespace)
            assigned = [
                value
                for name, value in namespace.items()
                if not name.startswith("_") and value is not example_globals.get(name)
            ]
            floats = [leaf for leaf in jax.tree.leaves(assigned) if eqx.is_inexact_array(leaf)]
            assert assigned and all(np.isfinite(array).mean() > 0.9 for array in floats)


@pytest.mark.slow
def test_readme_commands_succeed(run_cli, rng):
    example_globals = build_example_globals(rng)
    tifffile.imwrite("micrograph.tif", example_globals["image"])
    fits.writeto("frame.fits", example_globals["image"])
    for name in ("log.csv", "runs.csv"):
        pandas.DataFrame({"time": example_globals["x"], "yield": example_globals["y"]}).to_csv(
            name, index=False
        )
    shutil.copytree(ROOT / "configs", "configs")
    lines = re.findall(r"^jaxlpa (.*)", "".join(find_code_blocks("README.md", "sh")), re.MULTILINE)
    assert len(lines) == 5 and [run_cli(line)[0] for line in lines] == [0] * 5


@pytest.mark.parametrize("page", PAGES)
def test_link_targets_exist(page):
    prose = re.sub(r"```.*?```", "", PAGES[page].read_text("utf-8"), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", prose):
        path = PAGES[page].parent / (file or page)
        assert path.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
            assert anchor in anchors


def test_reference_page_is_current_and_complete():
    text = runpy.run_path(ROOT / "experiments" / "write_reference.py")["build_reference"]()
    assert text == PAGES["reference.md"].read_text("utf-8")
    assert all(f"### `{name}" in text for name in jaxlpa.__all__)
