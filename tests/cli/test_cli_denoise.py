import os
import subprocess
import sys
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from references import draw_shapes_image, rms

from jaxlpa import denoise

CLEAN_IMAGE = draw_shapes_image()


@pytest.fixture
def gray_image(rng):
    return (
        np.clip(CLEAN_IMAGE + 5 * rng.standard_cauchy(CLEAN_IMAGE.shape), 0, 255)
        .round()
        .astype(np.uint8)
    )


@pytest.fixture
def color_image(gray_image):
    return np.dstack([gray_image, 255 - gray_image, gray_image.T])


def load_image(name):
    return imagecodecs.imread(name) if name.endswith("png") else tifffile.imread(name)


@pytest.mark.parametrize(
    ("dtype", "factor", "source", "target"),
    [
        (np.uint8, 1, "in.png", "out.png"),
        (np.uint16, 257, "in.png", "out.TIF"),
        (np.uint16, 257, "in.tif", "out.png"),
        (np.int32, -1000, "in.tif", "out.tif"),
        (np.float32, 1e-3, "in.tif", "out.tiff"),
    ],
)
@pytest.mark.parametrize("channels", [1, 3])
def test_denoise_preserves_dtype_and_matches_python_api(
    run_cli, gray_image, color_image, dtype, factor, source, target, channels
):
    pixels = ((gray_image if channels == 1 else color_image) * float(factor)).astype(dtype)
    if source.endswith("png"):
        imagecodecs.imwrite(source, pixels)
    else:
        tifffile.imwrite(
            source, pixels, photometric="rgb" if channels == 3 else None, compression="lzw"
        )
    status, output, errors = run_cli(f"denoise {source} {target} --dtype same")
    assert (status, errors) == (0, "") and " on " in output
    expected = denoise(pixels, channel_axis=None if channels == 1 else -1)
    assert load_image(target).dtype == dtype
    assert_allclose(load_image(target), expected, atol=1e-6 if dtype == np.float32 else 0.501)


@pytest.mark.slow
def test_pages_are_denoised_separately_unless_volume_is_set(run_cli, gray_image):
    stack = np.stack([np.roll(gray_image, k, axis=0) for k in range(5)])
    metadata = {"axes": "ZYX", "spacing": 2.5, "unit": "um"}
    tifffile.imwrite("in.tif", stack, imagej=True, resolution=(4, 4), metadata=metadata)
    for page in stack:
        tifffile.imwrite("appended.tif", page, append=True)
    assert run_cli("denoise appended.tif frames.tif --dtype same")[0] == 0
    assert run_cli("denoise in.tif volume.tif --volume --plot plot.png --dtype same")[0] == 0
    assert_allclose(tifffile.imread("frames.tif", key=3), denoise(stack[3]), atol=0.51)
    assert_allclose(load_image("volume.tif"), denoise(stack), atol=0.51)
    assert Image.open("plot.png").width > 1000
    with tifffile.TiffFile("volume.tif") as file:
        assert file.imagej_metadata["spacing"] == 2.5 and file.pages[0].resolution == (4, 4)


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_alpha_is_preserved_and_transparent_pixels_are_ignored(run_cli, color_image, suffix):
    pixels = np.dstack([color_image, np.tile(np.uint8(255 * (np.arange(64) < 40)), (64, 1))])
    for name, transparent_value in (("a", 0), ("b", 255)):
        pixels[:, 40:, :3] = transparent_value
        Image.fromarray(pixels).save(f"{name}.{suffix}")
        assert run_cli(f"denoise {name}.{suffix} out_{name}.{suffix} --fill")[0] == 0
    result = np.asarray(Image.open(f"out_b.{suffix}"))
    assert_array_equal(result[:, :40], load_image(f"out_a.{suffix}")[:, :40])
    assert_array_equal(result[:, 40:], pixels[:, 40:])
    assert_array_equal(result[..., 3], pixels[..., 3])


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_palette_is_expanded_to_rgb(run_cli, color_image, suffix):
    image = Image.fromarray(color_image).quantize()
    image.save(f"in.{suffix}")
    assert run_cli(f"denoise in.{suffix} out.png")[0] == 0
    assert_allclose(
        load_image("out.png"), denoise(np.asarray(image.convert("RGB")), channel_axis=-1), atol=0.51
    )


def test_denoise_options_are_forwarded_to_python_api(run_cli, gray_image):
    mask = np.zeros(gray_image.shape, bool)
    mask[20:24, 20:24] = True
    Image.fromarray(gray_image).save("in.png")
    Image.fromarray(mask).save("mask.png")
    tifffile.imwrite("variance.tif", np.full(gray_image.shape, 64, np.float32))
    assert (
        run_cli("denoise in.png out.png --mask mask.png --variance variance.tif --strength 2")[0]
        == 0
    )
    assert_allclose(
        load_image("out.png"), denoise(gray_image, mask=mask, scale=8, strength=2), atol=0.51
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("denoise absent.png out.png", "does not exist"),
        ("denoise text.png out.png", "pass an intact file"),
        ("denoise truncated.png out.png", "pass an intact file"),
        ("denoise truncated.tif out.tif", "pass an intact file"),
        ("denoise uneven.tif out.tif", "differ in size"),
        ("denoise in.png out.png --fast", "--help"),
        ("denoise in.png out.png --strength -1", "strength has the value -1"),
        ("denoise in.png out.png --volume", "omit --volume"),
        ("denoise in.png out.png --mask stack.tif", "--mask has shape"),
        ("denoise in.png out.png --plot plot.xyz", ".png"),
        ("denoise in.png out.png --plot nowhere/plot.png", "create it first"),
        ("denoise in.png out.bmp", ".tif"),
        ("denoise in.png in.png", "choose a new name"),
        ("denoise stack.tif out.png", "cannot store"),
        ("denoise in.png", "OUT"),
        ("denoise in.png out.png --missing none", "pass a number"),
        ("denoise in.png out.png --missing -1", "that uint8 can represent"),
        ("denoise in.png out.png --dtype float32", "cannot store float32"),
        ("despike in.png out.png --x time", "for tables"),
        ("sharpen", "--help"),
    ],
)
def test_invalid_arguments_print_one_error_line_and_modify_no_file(
    run_cli, gray_image, arguments, message
):
    Image.fromarray(gray_image).save("in.png")
    tifffile.imwrite("stack.tif", np.zeros((5, 9, 9), np.float32))
    for size in (8, 9):
        tifffile.imwrite("uneven.tif", gray_image[:size], append=True)
    Path("truncated.png").write_bytes(Path("in.png").read_bytes()[:900])
    Path("truncated.tif").write_bytes(Path("stack.tif").read_bytes()[:900])
    Path("text.png").write_text("not an image")
    Path("out.png").write_text("an earlier result")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, output, errors = run_cli(f"{arguments} --overwrite")
    assert status and not output and errors.count("\n") == 1 and message in errors
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_plot_failure_leaves_no_output(run_cli, gray_image, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    Image.fromarray(gray_image).save("in.png")
    monkeypatch.setattr("jaxlpa.plot.denoising", raise_disk_full)
    status, _, errors = run_cli("denoise in.png out.png --plot plot.png")
    assert status and "No space left" in errors
    assert os.listdir() == ["in.png"]


@pytest.mark.slow
def test_demo_uses_cpu_fallback_and_reduces_error(tmp_path):
    from matplotlib import cbook

    environment = {"JAX_PLATFORMS": "rocm", "JAXLPA_CACHE_DIR": str(tmp_path / "cache")}
    arguments = [sys.executable, "-m", "jaxlpa", "demo", "--out", tmp_path]
    process = subprocess.run(
        arguments, env=os.environ | environment, capture_output=True, text=True, check=True
    )
    assert "on the CPU" in process.stdout and (tmp_path / "demo.png").exists()
    clean = np.asarray(
        Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)), float
    )
    errors = [
        rms(load_image(str(tmp_path / f"{name}.png")) - clean) for name in ("noisy", "denoised")
    ]
    assert errors[1] < errors[0] / 4
