"""Reading and writing the common image and table formats."""

import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import tifffile
from astropy.io import fits
from astropy.table import Table
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageCms, PngImagePlugin
from references import draw_shapes_image

from jaxlpa import denoise, despike, smooth


@pytest.fixture
def frame(rng):
    frame = (draw_shapes_image() + 2 * rng.standard_normal((64, 64))).round().astype(np.uint8)
    frame[5, 50] = 255
    return frame


@pytest.fixture
def stack(frame):
    return np.stack([np.roll(frame, k, 1) for k in range(3)]).astype(np.uint16) * 200


@pytest.mark.parametrize("source", ["png", "jpg", "tif"])
@pytest.mark.parametrize("target", ["png", "jpg", "tif"])
def test_resolution_profile_and_orientation_are_preserved(run_cli, frame, source, target):
    exif, text = Image.Exif(), PngImagePlugin.PngInfo()
    exif[274] = 3
    text.add_text("Author", "the laboratory")
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    options = {"dpi": (300, 150), "icc_profile": profile, "exif": exif, "pnginfo": text}
    Image.fromarray(frame).save(f"in.{source}", **options)
    assert run_cli(f"denoise in.{source} out.{target} --dtype same")[0] == 0
    with Image.open(f"out.{target}") as result:
        assert_allclose(np.array(result.info["dpi"], float), (300, 150), atol=0.1)
        assert result.info["icc_profile"] == profile and result.getexif()[274] == 3
        assert ("Author" in result.info) == (source == target == "png")
    pixels = tifffile.imread("out.tif") if target == "tif" else Image.open(f"out.{target}")
    assert np.abs(pixels - draw_shapes_image()).mean() < 2


@pytest.mark.parametrize("kind", ["float", "unsigned", "scaled", "compressed"])
def test_fits_output_preserves_headers_other_extensions_and_inliers(run_cli, frame, kind):
    data = frame.astype(">f4") if kind in ("float", "scaled") else frame.astype(np.uint16) * 250
    science = (fits.CompImageHDU if kind == "compressed" else fits.ImageHDU)(
        data.copy(), name="SCI"
    )
    if kind == "scaled":
        science.scale("int16", bscale=0.25, bzero=100)
    science.header["EXPTIME"] = 30, "seconds"
    table = fits.BinTableHDU(Table({"star": ["a", "b"]}))
    variance = fits.ImageHDU(np.full(data.shape, (data.max() / 125) ** 2, ">f4"), name="VAR")
    fits.HDUList([fits.PrimaryHDU(), variance, science, table]).writeto("in.fits", checksum=True)
    assert run_cli("despike in.fits out.fits --variance var --outliers outliers.fits")[0] == 0
    expected, is_outlier = despike(data, scale=data.max() / 125)
    assert_allclose(fits.getdata("out.fits", "SCI"), expected, atol=0.13)
    assert_array_equal(fits.getdata("outliers.fits"), 255 * is_outlier)
    assert_array_equal(fits.getdata("out.fits", "SCI")[~is_outlier], data[~is_outlier])
    with fits.open("in.fits") as before, fits.open("out.fits", checksum=True) as after:
        del after[2].header["HISTORY"]
        for old, new in zip(before, after, strict=True):
            assert fits.HeaderDiff(old.header, new.header, ["CHECKSUM", "DATASUM"]).identical
        assert list(after[3].data["star"]) == ["a", "b"]
    assert run_cli("despike in.fits other.fits --ext 1")[0] == 0
    assert_array_equal(fits.getdata("other.fits", "SCI"), data)
    assert "1 VAR, 2 SCI" in run_cli("despike in.fits[ERR] new.fits")[2]


@pytest.mark.parametrize(
    "name", ["plain.tif", "compressed.tif", "in.npy", "in.h5:/scan/data", "in.h5"]
)
def test_stacks_are_streamed(run_cli, stack, name, monkeypatch):
    monkeypatch.setattr("jaxlpa._api.images.out_of_core.CHUNK_SIZE", 2**14)
    tifffile.imwrite("plain.tif", stack, byteorder=">", photometric="minisblack")
    tifffile.imwrite("compressed.tif", stack, compression="zlib", photometric="minisblack")
    np.save("in.npy", stack.astype(">u2"))
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("scan/data", data=stack, chunks=True).attrs["units"] = "counts"
    with h5py.File("out.h5", "w") as file:
        file["earlier"] = [1, 2]
    for target in ("out.tif", "out.npy", "out.h5:/clean"):
        assert run_cli(f"despike {name} {target}")[0] == 0
    with h5py.File("out.h5") as file:
        assert list(file["earlier"]) == [1, 2] and len(file["clean"].attrs) == ("h5" in name)
        for result in (tifffile.imread("out.tif"), np.load("out.npy"), file["clean"]):
            assert_array_equal(result, [despike(frame)[0] for frame in stack])


def test_color_npy_requires_channel_axis(run_cli, frame):
    color_image = np.dstack([frame, frame.T, 255 - frame])
    np.save("in.npy", np.moveaxis(color_image, -1, 0))
    np.save("last.npy", np.asfortranarray(color_image))
    assert "--channel-axis" in run_cli("denoise last.npy out.png")[2]
    for source in ("last.npy --channel-axis 2", "in.npy --channel-axis 0"):
        assert run_cli(f"denoise {source} out.png --overwrite")[0] == 0
        assert_allclose(Image.open("out.png"), denoise(color_image, channel_axis=-1), atol=0.51)


def test_batch_continues_after_a_corrupt_file(run_cli, frame):
    Path("scan").mkdir()
    for name in ("a.png", "c.tif"):
        Image.fromarray(frame).save(f"scan/{name}")
    Path("scan/b.png").write_bytes(Path("scan/a.png").read_bytes()[:200])
    Path("scan/notes.txt").touch()
    for sources, output_directory in (("scan", "one"), ("scan/a.png scan/b.png scan/c.tif", "two")):
        status, _, errors = run_cli(f"denoise {sources} {output_directory}")
        assert status == 1 and "b.png" in errors and "1 of 3" in errors
        assert sorted(os.listdir(output_directory)) == [".jaxlpa-written", "a.png", "c.tif"]
    assert "all 2 files failed" in run_cli("denoise scan/b.png scan/notes.txt three")[2]
    assert not Path("three").exists()
    assert "new name" in run_cli("denoise scan scan")[2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("denoise short.fits out.fits", "truncated"),
        ("denoise short.npy out.npy", "short.npy"),
        ("denoise short.jpg out.png", "truncated"),
        ("denoise huge.png out.png", "exceeds the limit"),
        ("denoise huge.fits out.fits", "exceeds the limit"),
        ("denoise objects.npy out.npy", "objects"),
        ("denoise in.fits out.png", "cannot store float32"),
        ("denoise in.fits out.fits --scale 1 --gain 2", "one of"),
        ("despike in.jpg out.jpg", "changes every pixel"),
        ("despike in.fits out.fits --mask DQ", "no image DQ"),
    ],
)
def test_unsupported_input_is_rejected_without_output(run_cli, frame, arguments, message):
    fits.writeto("in.fits", np.float32(frame))
    np.save("in.npy", frame)
    np.save("objects.npy", np.array([{}]))
    Image.fromarray(frame).save("in.jpg")
    for suffix, length in (("fits", 5000), ("npy", 900), ("jpg", 500)):
        Path(f"short.{suffix}").write_bytes(Path(f"in.{suffix}").read_bytes()[:length])
    with Path("huge.png").open("wb") as file:
        file.write(b"\x89PNG\r\n\x1a\n")
        PngImagePlugin.putchunk(file, b"IHDR", 2 * (10**5).to_bytes(4) + bytes([8, 0, 0, 0, 0]))
        PngImagePlugin.putchunk(file, b"IDAT", b"")
    with Path("huge.fits").open("wb") as file:
        cards = {"SIMPLE": True, "BITPIX": 8, "NAXIS": 2, "NAXIS1": 57600, "NAXIS2": 57600}
        file.write(fits.Header(cards).tostring().encode())
        file.truncate(2880 + 57600**2)
    before = set(os.listdir())
    status, _, errors = run_cli(arguments)
    assert status and errors.count("\n") == 1 and message in errors
    assert set(os.listdir()) == before


def test_smooth_reads_fits_table(run_cli, rng):
    time = 2460000.5 + np.arange(200) / 720
    flux = np.float32(np.sin(np.arange(200) / 20) + 0.1 * rng.standard_normal(200))
    time[7], flux[9] = np.nan, np.nan
    Table({"TIME": time, "FLUX": flux, "BAND": ["007"] * 200, "XY": np.ones((200, 2), int)}).write(
        "in.fits"
    )
    assert run_cli("smooth in.fits --x time --y flux --out out.csv")[0] == 0
    result = pd.read_csv("out.csv", dtype={"BAND": str})
    assert_allclose(result.TIME, time, rtol=1e-15)
    assert (result.BAND[0], result.XY[0]) == ("007", "1 1")
    assert_allclose(result.FLUX_smooth, smooth(time, flux).value, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("failure", [signal.SIGINT, signal.SIGHUP, signal.SIGKILL, "disk full"])
def test_failed_command_leaves_no_partial_output(failure, tmp_path, rng):
    np.save(tmp_path / "in.npy", rng.random((40, 512, 512), np.float32))
    (tmp_path / "out.tif").write_text("an earlier result")
    limit = 2**20 if failure == "disk full" else resource.RLIM_INFINITY
    script = (
        f"import resource, signal; resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}));"
        "signal.signal(signal.SIGINT, signal.default_int_handler);"
        "signal.signal(signal.SIGHUP, signal.SIG_DFL);"
        "from jaxlpa._cli import main; main()"
    )
    process = subprocess.Popen(
        [sys.executable, "-c", script, "denoise", "in.npy", "out.tif", "--overwrite"],
        cwd=tmp_path,
        env=os.environ | {"JAXLPA_CACHE_DIR": str(tmp_path / "cache")},
        stderr=subprocess.PIPE,
        text=True,
    )
    if failure != "disk full":
        while process.poll() is None and not list(tmp_path.glob("cache/*")):
            time.sleep(0.05)
        process.send_signal(failure)
    errors = process.communicate(timeout=120)[1]
    assert process.returncode and len(errors.strip().splitlines()) == (failure != signal.SIGKILL)
    assert [path.read_text() for path in tmp_path.rglob("*.tif")] == ["an earlier result"]
    assert failure == signal.SIGKILL or not list(tmp_path.glob(".jaxlpa*"))
