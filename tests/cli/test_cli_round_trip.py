"""Round trips: without outliers, despike preserves a file as read by the library that wrote it."""

import netCDF4
import numpy as np
import pytest
import rasterio
from astropy.io import fits
from numpy.testing import assert_equal
from PIL import Image, ImageCms, PngImagePlugin
from PIL.TiffImagePlugin import IFDRational

SEEDS = [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 24))]
pytestmark = pytest.mark.parametrize("seed", SEEDS)


class OptionSampler:
    """A seeded source of random file options and outlier-free pixels."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def choose(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def make_pixels(self, dtype, *pages):
        values = self.rng.uniform(60, 70, (*pages, 64, 64))
        return (values * self.choose(1, -1 if np.dtype(dtype).kind != "u" else 1)).astype(dtype)


@pytest.fixture
def check_round_trip(run_cli_checked):
    """A function that despikes in.SUFFIX, and compares the input and output with `read`."""

    def run_and_compare(suffix, read_file, member=""):
        output, errors = run_cli_checked(f"despike in.{suffix}{member} out.{suffix}")
        assert "replaced 0 " in output and not errors
        assert_equal(read_file(f"out.{suffix}"), read_file(f"in.{suffix}"))

    return run_and_compare


def test_geotiff_round_trips(check_round_trip, seed):
    sampler = OptionSampler(seed)
    pixels = sampler.make_pixels(
        sampler.choose("u1", "u2", "i2", "i4", "f4", "f8"), sampler.choose(1, 3)
    )
    options = {
        "ENDIANNESS": ("BIG", "LITTLE")[seed % 2],
        "BIGTIFF": sampler.choose("YES", "NO"),
        "compress": sampler.choose("none", "lzw", "deflate", "zstd", "packbits"),
        "interleave": sampler.choose("pixel", "band"),
        "nodata": sampler.choose(None, 0, 127),
        "crs": sampler.choose("EPSG:32633", "EPSG:4326"),
        "transform": rasterio.Affine(*sampler.rng.uniform(1, 50, 6)),
    } | sampler.choose({}, {"tiled": True, "blockxsize": 16, "blockysize": 48})
    pixels[:, :9, :5] = options["nodata"] if options["nodata"] is not None else pixels[:, :9, :5]
    with rasterio.open(
        "in.tif", "w", "GTiff", 64, 64, len(pixels), dtype=pixels.dtype, **options
    ) as file:
        file.write(pixels)
        file.scales, file.offsets, file.units = (
            [value] * file.count for value in (0.01, -273.15, "°C")
        )
        file.descriptions = [f"band {index}" for index in file.indexes]
        file.update_tags(TIFFTAG_DATETIME="2024:05:06 07:08:09", site="Öland")
        file.update_tags(1, STATISTICS_MAXIMUM=70)
        if sampler.choose(True, False):
            file.write_mask(sampler.rng.random((64, 64)) > 0.02)

    def read_file(name):
        with rasterio.open(name) as file:
            bands = [
                file.scales,
                file.offsets,
                file.units,
                file.descriptions,
                file.colorinterp,
                file.mask_flag_enums,
            ]
            return file.meta, bands, file.tags(), file.tags(1), file.read(), file.read_masks()

    check_round_trip("tif", read_file)


def test_multipage_tiff_round_trips(check_round_trip, seed):
    sampler = OptionSampler(seed)
    dtype = (">u2", "u1", "<u2", "f4", "i4")[seed % 5]
    exif = build_exif(sampler)
    pages = [Image.fromarray(page) for page in sampler.make_pixels(dtype, sampler.choose(1, 3))]
    for index, page in enumerate(pages):
        page.encoderinfo = {"description": f"page {index}"}
    extra = {
        34682: "[Scan]\r\nPixelWidth=5e-9\r\n",
        700: b"<x:xmpmeta/>",
        33723: b"\x1c\x02\x05\0\x03abc",
    }
    compression = "raw" if dtype == ">u2" else sampler.choose("raw", "tiff_lzw")
    exif.update(extra)
    if compression != "raw":  # Pillow's compressor writes no subdirectories
        del exif[34665], exif[34853]
    options = {"compression": compression, "exif": exif.tobytes()} | sampler.choose(
        {}, {"dpi": (300, 150)}
    )
    pages[0].save("in.tif", save_all=True, append_images=pages[1:], **options)

    def read_file(name):
        storage_codes = (259, 273, 277, 278, 279, 284, 339, 34665, 34853)
        with Image.open(name) as image:
            contents = [dict(image.getexif().get_ifd(code)) for code in (34665, 34853)]
            for index in range(image.n_frames):
                image.seek(index)
                contents += [
                    {
                        code: value
                        for code, value in image.tag_v2.items()
                        if code not in storage_codes
                    },
                    np.array(image),
                ]
        return contents

    check_round_trip("tif", read_file)


def build_exif(sampler):
    exif = Image.Exif()
    exif.update({274: sampler.choose(1, 3), 271: "a maker", 306: "2024:05:06 07:08:09"})
    exif[34665] = {33434: IFDRational(1, sampler.choose(60, 250)), 36867: "2024:05:06 07:08:09"}
    exif[34853] = {1: "N", 2: (IFDRational(48), IFDRational(51), IFDRational(297, 10))}
    return exif


def test_png_round_trips(check_round_trip, seed):
    sampler = OptionSampler(seed)
    text = PngImagePlugin.PngInfo()
    channels = seed % 4 + 1
    pixels = sampler.make_pixels(
        sampler.choose("u1", "u2") if channels == 1 else "u1", channels
    ).T.squeeze()
    text.add_text("Author", "the laboratory", zip=sampler.choose(True, False))
    text.add_itxt("Título", "µm", "es")
    text.add(b"sBIT", bytes([7] * channels))
    text.add(b"prVt", b"a private chunk")
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    options = sampler.choose({}, {"dpi": (300, 150)}) | sampler.choose({}, {"icc_profile": profile})
    Image.fromarray(pixels).save("in.png", pnginfo=text, exif=build_exif(sampler), **options)

    def read_file(name):
        with Image.open(name) as image, open(name, "rb") as file:
            return np.array(image), image.info, image.private_chunks, b"sBIT" in file.read()

    check_round_trip("png", read_file)


def test_fits_round_trips(check_round_trip, seed):
    sampler = OptionSampler(seed)
    dtype = ("f4", "u2", "i2", "f8", "u1", "i4", "i1", "u4")[seed % 8]
    pixels = sampler.make_pixels(dtype, *sampler.choose((), (3,)))
    header = fits.Header({"DATAMAX": 99, "GAIN": 1.5})
    header.add_history("flat-fielded")
    if dtype[0] == "f":
        pixels[..., 3, 4] = np.nan
    elif dtype in ("i2", "i4"):
        pixels[..., 3, 4] = header["BLANK"] = -999
    if seed % 3 == 2:
        image = fits.ImageHDU(pixels, header, "SCI")
    else:
        method = sampler.choose("RICE_1", "GZIP_1", "GZIP_2")
        tiles = sampler.choose(None, (1, 16, 32)[-pixels.ndim :])
        image = fits.CompImageHDU(
            pixels, header, "SCI", method, tiles, quantize_method=sampler.choose(1, -1)
        )
    other = fits.CompImageHDU(
        sampler.make_pixels("f4"), name="SKY", quantize_level=4, quantize_method=1
    )
    table = fits.BinTableHDU.from_columns([fits.Column("n", "PJ()", array=[[1], [2, 3]])])
    fits.HDUList([fits.PrimaryHDU(), image, other, table]).writeto(
        "in.fits", checksum=sampler.choose(True, False)
    )

    def read_file(name):
        with fits.open(name, checksum=True, disable_image_compression=True) as stored:
            checksums = [
                (extension.verify_checksum(), extension.verify_datasum(), type(extension))
                for extension in stored
            ]
        with fits.open(name, memmap=False) as extensions:
            cards = [
                [
                    (card.keyword, card.value)
                    for card in extension.header.cards
                    if "SUM" not in card.keyword
                ]
                for extension in extensions
            ]
            return (
                checksums,
                cards,
                [extension.data for extension in extensions[:3]],
                list(extensions[3].data["n"]),
            )

    check_round_trip("fits", read_file)


def test_netcdf_round_trips(check_round_trip, seed):
    sampler = OptionSampler(seed)
    endian = ("big", "little")[seed % 2]
    dtype = np.dtype(sampler.choose("i2", "f4", "f8", "u2"))
    options = {"endian": endian, "fill_value": 9999, "compression": sampler.choose(None, "zlib")}
    with netCDF4.Dataset("in.nc", "w") as file:
        file.title = "a test dataset"
        for name, size in {"time": 3, "y": 64, "x": 64}.items():
            file.createDimension(name, None if name == "time" else size)
            file.createVariable(name, "f8", name)[:] = np.arange(size)
        dtype = dtype.newbyteorder(endian)
        chunks = sampler.choose(None, (1, 16, 48), (2, 48, 16))
        data = file.createVariable("t", dtype, ("time", "y", "x"), chunksizes=chunks, **options)
        data[:] = np.ma.array(
            sampler.make_pixels(dtype, 3), mask=sampler.rng.random((3, 64, 64)) < 0.02
        )
        data.units = "K"
        data.scale_factor = 0.5

    def read_file(name):
        with netCDF4.Dataset(name) as file:
            return vars(file), [
                (
                    key,
                    variable.dimensions,
                    vars(variable),
                    variable.filters(),
                    variable.chunking(),
                    variable.endian(),
                    variable[:].filled(0),
                )
                for key, variable in file.variables.items()
            ]

    check_round_trip("nc", read_file, sampler.choose("", ":/t"))


def test_npy_round_trips(check_round_trip, seed):
    sampler = OptionSampler(seed)
    dtype = np.dtype("<>"[seed % 2] + sampler.choose("u2", "i4", "i8", "f2", "f4", "f8"))
    np.save(
        "in.npy",
        np.asarray(
            sampler.make_pixels(dtype, *sampler.choose((), (3,))), order=sampler.choose("C", "F")
        ),
    )
    check_round_trip("npy", lambda name: (np.load(name), np.load(name).dtype.name))
