"""FITS and HDF5 files: extensions, datasets and the links between them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import hdf5plugin
import netCDF4
import numpy as np
import pytest
import tifffile
from astropy.io import fits
from numpy.testing import assert_allclose, assert_array_equal


def find_changed_pixels(before, after):
    """Return the indices at which two arrays differ."""
    return np.argwhere(before != after).tolist()


@pytest.mark.parametrize("dtype", ["f4", "u2"])
@pytest.mark.parametrize("compressed", [True, False])
def test_despike_changes_only_the_outlier_in_compressed_fits(
    run_cli_checked, image_with_hot_pixel, dtype, compressed
):
    header = fits.Header({"DATAMAX": 250, "OBJECT": "M31"})
    image = fits.CompImageHDU(
        image_with_hot_pixel.astype(dtype), header, quantize_method=1, quantize_level=4
    )
    extensions = [fits.PrimaryHDU(), image] if compressed else [fits.PrimaryHDU(image.data, header)]
    fits.HDUList(extensions).writeto("in.fits", checksum=True)
    run_cli_checked("despike in.fits out.fits.fz")
    after, header = fits.getdata("out.fits.fz", header=True)
    assert find_changed_pixels(fits.getdata("in.fits"), after) == [[20, 20]]
    assert after.dtype.name == np.dtype(dtype)
    assert_allclose(header["DATAMAX"], after.max())
    assert "jaxlpa despike" in str(header["HISTORY"]) and header["OBJECT"] == "M31"
    with fits.open("out.fits.fz", disable_image_compression=True) as stored:
        assert stored[1].header["ZIMAGE"] and stored[1].verify_checksum() == 1


@pytest.mark.parametrize("factor", [1, 0.1])
def test_fits_blank_stays_missing_in_every_output_format(
    run_cli_checked, image_with_hot_pixel, factor
):
    stored = np.int16(image_with_hot_pixel)
    stored[3, 4] = -32768
    image = fits.PrimaryHDU(stored)
    image.header.update({"BLANK": -32768, "BSCALE": factor, "BZERO": 0})
    image.writeto("in.fits")
    readers = {"fits": fits.getdata, "npy": np.load, "tif": tifffile.imread}
    for suffix, read in readers.items():
        run_cli_checked(f"denoise in.fits out.{suffix} --scale {factor / 2}")
        assert np.argwhere(np.isnan(read(f"out.{suffix}"))).tolist() == [[3, 4]]
    assert fits.getheader("out.fits")["BITPIX"] < 0
    assert_allclose(fits.getdata("out.fits"), np.load("out.npy"))
    run_cli_checked("despike in.fits same.fits")
    assert find_changed_pixels(stored, fits.getdata("same.fits", do_not_scale_image_data=True)) == [
        [20, 20]
    ]
    run_cli_checked("despike in.fits out.h5")
    with netCDF4.Dataset("out.h5") as file:
        assert np.argwhere(np.ma.masked_invalid(file["data"][:]).mask).tolist() == [[3, 4]]


def test_mask_and_noise_map_match_the_extension_version(
    run_cli, run_cli_checked, smooth_noisy_image
):
    extensions = [fits.PrimaryHDU()]
    for chip in (1, 2):
        data = np.float32(smooth_noisy_image)
        flags = np.zeros((64, 64), np.int16)
        data[10, 10] = data[20, 20] = 900
        flags[10 * chip, 10 * chip] = 4
        arrays = {"SCI": data, "ERR": np.full_like(data, 2e3 if chip == 1 else 2), "DQ": flags}
        extensions += [fits.ImageHDU(array, name=name, ver=chip) for name, array in arrays.items()]
    fits.HDUList(extensions).writeto("in.fits")
    assert not run_cli_checked("despike in.fits out.fits --ext SCI,2 --mask DQ --sigma ERR")[1]
    assert find_changed_pixels(data, fits.getdata("out.fits", "SCI", 2)) == [[10, 10]]
    assert "not processed: 4 SCI,2." in run_cli_checked("despike in.fits first.fits")[1]
    assert "pass --sigma" in run_cli("despike in.fits other.fits --variance ERR")[2]
    fits.HDUList(extensions[:-1]).writeto("short.fits")
    assert "no image DQ,2" in run_cli("despike short.fits[SCI,2] other.fits --mask DQ")[2]


@pytest.mark.parametrize("attribute", ["_FillValue", "missing_value", "valid_range"])
def test_netcdf_float_output_preserves_missing_values_and_dimensions(
    run_cli_checked, image_with_hot_pixel, attribute
):
    pixels = np.int16(image_with_hot_pixel)
    pixels[::7, 9] = -9999
    with netCDF4.Dataset("in.nc", "w") as file:
        for name in "yx":
            file.createDimension(name, 64)
            file.createVariable(name, "f8", name)[:] = np.arange(64)
        fill_value = -9999 if attribute == "_FillValue" else None
        data = file.createVariable("t", "i2", ("y", "x"), fill_value=fill_value, compression="zlib")
        data[:] = pixels
        if fill_value is None:
            data.setncattr(attribute, np.int16([0, 999] if "range" in attribute else -9999))
    assert not run_cli_checked("denoise in.nc:/t out.nc --dtype float32")[1]
    with netCDF4.Dataset("out.nc") as file:
        data = file["t"]
        assert data.dimensions == ("y", "x") and data.dtype == "f4" and data.filters()["zlib"]
        assert_array_equal(data[:].mask, pixels < 0)
        assert data[:].min() > 70 and data[:].max() < 130


def write_nexus(name, data, **storage):
    """Write a NeXus file whose default signal is a hard link to the detector's `data`."""
    with h5py.File(name, "w") as file:
        file.attrs["default"] = "entry"
        file.create_group("entry").attrs.update({"NX_class": "NXentry", "default": "data"})
        file.create_group("entry/data").attrs.update({"NX_class": "NXdata", "signal": "data"})
        frames = file.create_dataset("entry/instrument/detector/data", data=data, **storage)
        frames.attrs["target"] = frames.name
        file["entry/data/data"] = frames
        file["entry/data/angle"] = [1.5]
        file["entry/instrument/detector/flat"] = np.ones((64, 64))


@pytest.mark.parametrize(
    "arguments",
    [
        "in.nx5 out.nxs",
        "in.nx5:/entry out.nxs --dtype float32",
        "in.nx5:/entry/instrument/detector/data copy.nxs --overwrite",
    ],
)
def test_nexus_output_preserves_links_attributes_and_chunking(
    run_cli_checked, image_with_hot_pixel, arguments
):
    write_nexus(
        "in.nx5", np.uint16(image_with_hot_pixel), chunks=(16, 64), **hdf5plugin.Bitshuffle()
    )
    shutil.copy("in.nx5", "copy.nxs")
    assert not run_cli_checked(f"despike {arguments}")[1]
    with h5py.File(arguments.split()[1]) as file:
        data = file["entry/data/data"]
        assert file[data.attrs["target"]] == data and find_changed_pixels(
            np.uint16(image_with_hot_pixel), data
        ) == [[20, 20]]
        assert file["entry/data"].attrs["signal"] == "data" and file["entry/data/angle"][0] == 1.5
        assert data.chunks == (16, 64) and data.id.get_create_plist().get_nfilters()


def test_renamed_dataset_warns_about_dropped_contents(run_cli_checked, image_with_hot_pixel):
    write_nexus("in.nxs", image_with_hot_pixel)
    assert "other contents" in run_cli_checked("despike in.nxs out.h5:/clean")[1]
    with h5py.File("out.h5") as file:
        assert list(file) == ["clean"] and "target" not in file["clean"].attrs


def test_lossy_hdf5_filter_is_not_reapplied(run_cli_checked, image_with_hot_pixel):
    write_nexus("in.nxs", image_with_hot_pixel, scaleoffset=0)
    run_cli_checked("despike in.nxs out.nxs")
    with h5py.File("in.nxs") as before, h5py.File("out.nxs") as after:
        assert find_changed_pixels(before["entry/data/data"][:], after["entry/data/data"]) == [
            [20, 20]
        ]


@pytest.mark.parametrize("link", ["group", "dataset", "virtual", "soft"])
def test_linked_hdf5_files_are_never_modified(run_cli, run_cli_checked, image_with_hot_pixel, link):
    with h5py.File("raw.h5", "w") as file:
        file["entry/data"] = image_with_hot_pixel
        file["entry/angle"] = [1.5]
    with h5py.File("master.h5", "w") as file:
        if link == "virtual":
            layout = h5py.VirtualLayout(image_with_hot_pixel.shape, image_with_hot_pixel.dtype)
            layout[:] = h5py.VirtualSource("raw.h5", "entry/data", image_with_hot_pixel.shape)
            file.create_virtual_dataset("entry/data", layout)
        elif link == "soft":
            file["far"] = h5py.ExternalLink("raw.h5", "/entry")
            file["entry/data"] = h5py.SoftLink("/far/data")
        else:
            name = "/entry" if link == "group" else "/entry/data"
            file[name] = h5py.ExternalLink("raw.h5", name)
    raw = Path("raw.h5").read_bytes()
    assert "also an input" in run_cli("despike master.h5:/entry/data raw.h5 --overwrite")[2]
    shutil.copy("master.h5", "copy.h5")
    assert "--overwrite" in run_cli("despike master.h5:/entry/data copy.h5")[2]
    for target in ("out.h5", "copy.h5"):
        run_cli_checked(f"despike master.h5:/entry/data {target} --overwrite")
        with h5py.File(target) as file:
            assert find_changed_pixels(image_with_hot_pixel, file["entry/data"]) == [[20, 20]]
    assert Path("raw.h5").read_bytes() == raw
    os.remove("raw.h5")
    status, _, errors = run_cli("despike master.h5:/entry/data new.h5")
    assert status and ("raw.h5" in errors or link != "virtual")


def test_hdf5_is_detected_by_signature(run_cli, run_cli_checked, image_with_hot_pixel):
    with h5py.File("in.mat", "w", userblock_size=512) as file:
        file.create_dataset("a", data=np.uint8(image_with_hot_pixel)).attrs["MATLAB_class"] = (
            np.bytes_("uint8")
        )
    with open("in.mat", "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")
    run_cli_checked("despike in.mat:/a out.mat --dtype float32")
    with h5py.File("out.mat") as file:
        assert file["a"].attrs["MATLAB_class"] == b"single" and file["a"][20, 20] < 130
    assert Path("out.mat").read_bytes().startswith(b"MATLAB 7.3")
    Path("old.hdf").write_bytes(b"\x0e\x03\x13\x01" + bytes(99))
    assert "HDF4" in run_cli("despike old.hdf out.h5")[2]
    netCDF4.Dataset("old.nc", "w", format="NETCDF3_CLASSIC").close()
    assert "nccopy" in run_cli("despike old.nc out.h5")[2]


@pytest.mark.slow
@pytest.mark.parametrize("storage", [{}, {"chunks": (1, 64, 64), "compression": "gzip"}])
def test_full_disk_prints_one_error_line_and_leaves_no_output(
    tmp_path, image_with_hot_pixel, storage
):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.create_dataset("data", data=np.float32([image_with_hot_pixel] * 3), **storage)
    script = (
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000));"
        "import jaxlpa._cli.runtime as runtime; runtime._use_cache = lambda: None;"
        "from jaxlpa._cli import main; main()"
    )
    arguments = [sys.executable, "-c", script, "despike", "in.h5", "out.h5:/clean"]
    process = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
    assert (
        process.returncode == 1
        and process.stderr.count("\n") == 1
        and "free space" in process.stderr
    )
    assert os.listdir(tmp_path) == ["in.h5"]
