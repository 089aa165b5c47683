"""Overwrite protection, and the dtype and missing values of outputs."""

import os
import threading
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
from astropy.io import fits
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from jaxlpa import Poisson, denoise
from jaxlpa._io.files import lock_outputs


def read_all_files():
    """Return the bytes of every file below the working directory, keyed by path."""
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "arguments",
    [
        "despike a.tif b.tif",
        "despike a.tif link.tif",
        "despike a.tif new.tif --outliers b.tif",
        "denoise a.tif new.tif --stderr b.tif",
        "despike a.tif b.h5",
        "despike a.tif b.h5:/data",
        "despike a.tif text.h5",
        "despike a.csv b.csv",
    ],
)
def test_existing_output_is_replaced_only_with_overwrite(
    run_cli, run_cli_checked, image_with_hot_pixel, arguments
):
    for name in "ab":
        tifffile.imwrite(f"{name}.tif", np.float32(image_with_hot_pixel))
        np.savetxt(f"{name}.csv", np.c_[:64, image_with_hot_pixel[20]], delimiter=",")
    with h5py.File("b.h5", "w") as file:
        file["data"] = image_with_hot_pixel
    Path("text.h5").write_text("notes")
    Path("link.tif").symlink_to("b.tif")
    before = read_all_files()
    status, _, errors = run_cli(arguments)
    assert status and "--overwrite" in errors and read_all_files() == before
    run_cli_checked(f"{arguments} --overwrite")
    assert any(read_all_files()[path] != old for path, old in before.items())


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_linked_input_is_never_replaced(run_cli, image_with_hot_pixel, link):
    np.save("in.npy", image_with_hot_pixel)
    link("in.npy", "out.npy")
    assert "also an input" in run_cli("despike in.npy out.npy --overwrite")[2]


def test_batch_resumes_and_protects_files_absent_from_journal(
    run_cli, run_cli_checked, image_with_hot_pixel
):
    os.mkdir("raw")
    for name in "abc":
        np.save(f"raw/{name}.npy", image_with_hot_pixel)
    run_cli_checked("despike raw/a.npy raw/b.npy clean")
    output = run_cli_checked("despike raw clean")[0]
    assert (output.count("Kept"), output.count("Wrote")) == (2, 1)
    np.save("raw/a.npy", image_with_hot_pixel[:60])
    np.save("clean/b.npy", image_with_hot_pixel[:9])
    before = read_all_files()
    assert run_cli("despike raw clean")[2].count("--overwrite") == 2
    assert run_cli("despike raw clean --threshold 4")[2].count("--overwrite") == 3
    assert read_all_files() == before


def test_concurrent_writer_blocks_and_both_datasets_are_stored(
    run_cli_checked, image_with_hot_pixel
):
    np.save("in.npy", image_with_hot_pixel)
    second_writer = threading.Thread(target=run_cli_checked, args=["despike in.npy out.h5:/second"])
    with lock_outputs([Path("out.h5")]):
        second_writer.start()
        second_writer.join(0.5)
        assert second_writer.is_alive() and not Path("out.h5").exists()
        with h5py.File("out.h5", "w") as file:
            file["first"] = image_with_hot_pixel
    second_writer.join()
    with h5py.File("out.h5") as file:
        assert list(file) == ["first", "second"] and sorted(os.listdir()) == ["in.npy", "out.h5"]


def test_despike_changes_only_the_outlier_line_of_a_table(run_cli_checked, image_with_hot_pixel):
    lines = [
        f"{index};{value:.2f}".replace(".", ",")
        for index, value in enumerate(image_with_hot_pixel[20])
    ]
    Path("in.csv").write_text("\n".join(["shift;counts", *lines, ""]))
    run_cli_checked("despike in.csv out.csv --y counts")
    assert find_changed_lines("in.csv", "out.csv") == [21]


def find_changed_lines(*names):
    """Return the indices of the lines at which two text files differ."""
    pairs = zip(*(Path(name).read_text().splitlines() for name in names), strict=True)
    return [index for index, (before, after) in enumerate(pairs) if before != after]


@pytest.mark.parametrize("streamed", [False, True])
def test_low_counts_are_written_as_floats_to_preserve_flux(
    run_cli, run_cli_checked, rng, monkeypatch, streamed
):
    monkeypatch.setattr("jaxlpa._cli.denoise._MAX_FULL_FIT_VALUES", 0 if streamed else 2**22)
    counts = rng.poisson(0.25, (64, 64)).astype(np.uint16)
    tifffile.imwrite("in.tif", counts)
    assert "as float32" in run_cli_checked("denoise in.tif out.tif --gain 1")[0]
    assert_allclose(tifffile.imread("out.tif"), denoise(counts, scale=Poisson(1)), atol=1e-5)
    assert_allclose(tifffile.imread("out.tif").sum(), counts.sum(), rtol=0.1)
    assert "--dtype" in run_cli("denoise in.tif out.png --gain 1")[2]
    run_cli_checked("denoise in.tif out.png --gain 1 --dtype same")


def test_integer_dtype_is_kept_when_quantization_step_is_small(run_cli_checked, smooth_noisy_image):
    tifffile.imwrite("in.tif", np.uint16(300 * smooth_noisy_image))
    assert "float" not in run_cli_checked("denoise in.tif out.tif")[0]
    assert tifffile.imread("out.tif").dtype == np.uint16


@pytest.mark.parametrize("dtype", ["uint16", "int8", "float64"])
def test_dtype_option_sets_output_dtype(run_cli, run_cli_checked, smooth_noisy_image, dtype):
    fits.writeto("in.fits", np.float32(smooth_noisy_image), fits.Header({"OBJECT": "M31"}))
    run_cli_checked(f"despike in.fits out.fits --dtype {dtype}")
    pixels, header = fits.getdata("out.fits", header=True)
    assert pixels.dtype.name == dtype and header["OBJECT"] == "M31"
    assert_allclose(pixels, smooth_noisy_image, atol=0.51)
    np.save("gaps.npy", np.where(smooth_noisy_image > 120, np.nan, smooth_noisy_image))
    assert ("NaN" in run_cli(f"despike gaps.npy out.npy --dtype {dtype}")[2]) == ("int" in dtype)


def test_denoise_reads_sigma_map_and_writes_stderr_map(run_cli_checked, smooth_noisy_image):
    sigma = np.tile(np.linspace(2, 3, 64), (64, 1))
    smooth_noisy_image[5, 5] = np.nan
    np.save("in.npy", smooth_noisy_image)
    np.save("sigma.npy", sigma)
    run_cli_checked("denoise in.npy out.npy --sigma sigma.npy --stderr stderr.tif")
    fit = denoise(smooth_noisy_image, scale=sigma, return_fit=True)
    assert_allclose(np.load("out.npy"), fit.value, rtol=1e-6)
    assert_allclose(tifffile.imread("stderr.tif"), fit.stderr + 0 * smooth_noisy_image, rtol=1e-5)


def test_missing_option_marks_pixels_as_missing(run_cli_checked, smooth_noisy_image):
    depth = np.uint16(20 * smooth_noisy_image)
    depth[30:35, 30:35] = depth[5, 5] = 0
    Image.fromarray(depth).save("in.png")
    run_cli_checked("denoise in.png holes.png --missing 0")
    assert_array_equal(np.asarray(Image.open("holes.png")) == 0, depth == 0)
    run_cli_checked("denoise in.png filled.png --missing 0 --fill")
    assert_allclose(Image.open("filled.png"), 20 * smooth_noisy_image, atol=250)
