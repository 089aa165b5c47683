"""TIFF variants from GIS software, microscopes and cameras."""

import os
from pathlib import Path

import numpy as np
import pytest
import rasterio
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageCms
from rasterio.rpc import RPC

IS_INLIER = np.arange(64 * 64).reshape(64, 64) != 20 * 64 + 20


def create_geotiff(name, pixels, **options):
    """Write `pixels` to a single-band GeoTIFF, and return the open file."""
    georeference = {"crs": "EPSG:32633", "transform": rasterio.Affine(30, 0, 5e5, 0, -30, 4e6)}
    file = rasterio.open(
        name, "w", "GTiff", 64, 64, 1, dtype=pixels.dtype, **georeference, **options
    )
    file.write(pixels, 1)
    return file


@pytest.fixture
def rgb_image(image_with_hot_pixel):
    return np.dstack(
        [image_with_hot_pixel, image_with_hot_pixel - 30, image_with_hot_pixel + 3]
    ).astype(np.uint8)


@pytest.mark.parametrize("subcommand", ["denoise", "denoise --dtype same", "despike"])
@pytest.mark.parametrize(("dtype", "nodata"), [("f4", -3.4e38), ("i2", -9999), ("u1", 100)])
def test_nodata_is_preserved_and_does_not_affect_neighbors(
    run_cli_checked, image_with_hot_pixel, subcommand, dtype, nodata
):
    pixels = image_with_hot_pixel.astype(dtype)
    pixels[40:, 30:] = pixels[5, 5] = pixels[9, 50] = nodata
    pixels[55, 50] = 90
    create_geotiff("in.tif", pixels, nodata=nodata).close()
    run_cli_checked(f"{subcommand} in.tif out.tif")
    with rasterio.open("in.tif") as before, rasterio.open("out.tif") as after:
        assert_array_equal(after.read_masks(), before.read_masks())
        assert after.crs == before.crs and after.transform == before.transform
        heights = after.read(1, masked=True)
    assert heights.min() > 70 and heights.max() < 130


def test_fill_inpaints_nodata_and_masked_pixels_near_valid_data(
    run_cli_checked, smooth_noisy_image
):
    valid = np.ones((64, 64), bool)
    valid[5, 5] = valid[30:, 30:] = False
    pixels = np.where(valid, smooth_noisy_image, -9999).astype("f4")
    create_geotiff("value.tif", pixels, nodata=-9999).close()
    with create_geotiff("mask.tif", pixels) as file:
        file.write_mask(valid)
    for name in ("value.tif", "mask.tif"):
        run_cli_checked(f"denoise {name} filled_{name} --fill")
        with rasterio.open(f"filled_{name}") as file:
            heights = file.read(1, masked=True)
        assert (
            abs(heights[5, 5] - smooth_noisy_image[5, 5]) < 8
            and heights.mask[60, 60]
            and heights.min() > 70
        )
        run_cli_checked(f"despike {name} {name}.npy")
        assert_array_equal(np.isnan(np.load(f"{name}.npy")), ~valid)


def test_dropped_metadata_is_reported_in_one_line(run_cli_checked, image_with_hot_pixel):
    rpcs = RPC(**{key: [1.0] * 20 if "coeff" in key else 1.0 for key in RPC.__match_args__})
    with create_geotiff("in.tif", image_with_hot_pixel.astype("u1"), nodata=0, rpcs=rpcs) as file:
        file.write_mask(image_with_hot_pixel > 80)
        file.update_tags(1, STATISTICS_MAXIMUM=250, sensor="a")
        file.build_overviews([2, 4])
    errors = run_cli_checked("despike in.tif out.tif")[1]
    assert errors.count("\n") == 1 and "overviews" in errors
    with rasterio.open("in.tif") as before, rasterio.open("out.tif") as after:
        assert after.rpcs == before.rpcs is not None and after.tags(1) == {"sensor": "a"}
        assert_array_equal(after.read_masks(), before.read_masks())
    errors = run_cli_checked("despike in.tif out.png")[1]
    assert errors.count("\n") == 1
    assert all(name in errors for name in ("GeoKeyDirectory", "nodata value 0", "internal mask"))
    assert "dpi" not in Image.open("out.png").info and 282 not in Image.open("out.tif").tag_v2


def test_unmarked_thumbnail_is_dropped(run_cli_checked, image_with_hot_pixel):
    Image.fromarray(np.uint8(image_with_hot_pixel)).save(
        "in.tif", save_all=True, append_images=[Image.new("RGB", (16, 12))]
    )
    assert "thumbnails" in run_cli_checked("despike in.tif out.tif")[1]
    assert tifffile.imread("out.tif").shape == (64, 64)


@pytest.mark.parametrize("compression", ["tiff_lzw", "jpeg"])
def test_ycbcr_colors_are_preserved(run_cli_checked, rgb_image, compression):
    Image.fromarray(rgb_image).convert("YCbCr").save("in.tif", compression=compression)
    run_cli_checked("despike in.tif out.tif")
    before, after = (np.int16(Image.open(name).convert("RGB")) for name in ("in.tif", "out.tif"))
    assert np.mean(np.abs(before - after) <= 1) > 0.98


def test_cielab_chroma_is_treated_as_signed(run_cli, run_cli_checked, rng, smooth_noisy_image):
    gray = np.uint8(smooth_noisy_image[..., None] + rng.normal(0, 2, (64, 64, 3)))
    spaces = [ImageCms.createProfile(name) for name in ("sRGB", "LAB")]
    ImageCms.profileToProfile(Image.fromarray(gray), *spaces, outputMode="LAB").save("in.tif")
    run_cli_checked("denoise in.tif out.tif")
    before, after = (tifffile.imread(name)[..., 1:].view("i1") for name in ("in.tif", "out.tif"))
    assert before.min() < 0 < before.max() and np.abs(after).max() <= np.abs(before).max() < 20
    assert "CIELAB; use the suffix .tif" in run_cli("denoise in.tif out.png")[2]


def test_16_bit_palette_image_keeps_values_and_palette(run_cli_checked, rng, image_with_hot_pixel):
    pixels = np.uint16(image_with_hot_pixel * 200)
    palette = rng.integers(0, 2**16, (3, 2**16), np.uint16)
    tifffile.imwrite("in.tif", pixels, colormap=palette)
    run_cli_checked("despike in.tif out.tif")
    with tifffile.TiffFile("out.tif") as file:
        assert_array_equal(file.asarray()[IS_INLIER], pixels[IS_INLIER])
        assert_array_equal(file.pages[0].colormap, palette)


def test_palette_with_8_bit_entries_is_not_rescaled(run_cli_checked, rgb_image):
    image = Image.fromarray(rgb_image).quantize()
    palette = np.resize(np.uint16(image.getpalette()), (256, 3)).T
    tifffile.imwrite("in.tif", np.asarray(image), colormap=palette, metadata={"axes": "YX"})
    run_cli_checked("despike in.tif out.tif")
    assert np.mean(tifffile.imread("out.tif") == np.asarray(image.convert("RGB"))) > 0.9


def test_gray_palette_output_has_one_channel_and_avoids_reserved_levels(
    run_cli_checked, image_with_hot_pixel
):
    palette = np.tile(257 * np.arange(256, dtype=np.uint16), (3, 1))
    palette[1:, 9::9] = 0  # levels reserved for annotations, which the instrument never outputs
    pixels = np.uint8(image_with_hot_pixel) + (np.uint8(image_with_hot_pixel) % 9 == 0)
    text = "Pixel Size = 5.825 nm, 2 µs"
    pixels[60, 5:25] = 18
    vendor_tags = [(34119, "s", 0, text.encode("latin-1"), True)]
    tifffile.imwrite("in.tif", pixels, colormap=palette, extratags=vendor_tags, metadata=None)
    run_cli_checked("denoise in.tif out.tif --dtype same")
    with Image.open("out.tif") as image:
        assert image.mode == "P" and image.tag_v2[34119] == text
        assert_array_equal(np.ptp(np.asarray(image.convert("RGB")), axis=-1) > 0, pixels == 18)
    assert "ColorMap" in run_cli_checked("denoise in.tif floats.tif --dtype float32")[1]
    assert Image.open("floats.tif").mode == "F"


@pytest.mark.parametrize(("bits", "factor", "dtype"), [(12, 16, "u2"), (4, 1 / 16, "u1")])
def test_packed_bit_depth_is_preserved(run_cli_checked, image_with_hot_pixel, bits, factor, dtype):
    pixels = (image_with_hot_pixel * factor).astype(dtype)
    create_geotiff("in.tif", pixels, nbits=bits).close()
    run_cli_checked("despike in.tif out.tif")
    with rasterio.open("out.tif") as file:
        assert file.tags(1, "IMAGE_STRUCTURE")["NBITS"] == str(bits)
        assert np.mean(file.read(1) == pixels) > 0.8 and file.read(1).max() < pixels.max()


def build_ome_xml(names, file_name, size_z):
    """Return OME-XML for `file_name`. `names` has the file name and the page of each Z plane."""
    planes = "".join(
        f'<TiffData FirstZ="{z}" IFD="{page}" PlaneCount="1">'
        f'<UUID FileName="{name}">urn:uuid:{name}</UUID></TiffData>'
        for z, (name, page) in enumerate(names)
    )
    return (
        '<?xml version="1.0" encoding="UTF-8"?><OME xmlns="http://www.openmicroscopy.org/Schemas/'
        f'OME/2016-06" UUID="urn:uuid:{file_name}"><Image ID="Image:0"><Pixels ID="Pixels:0" '
        f'DimensionOrder="XYZCT" Type="uint8" SizeX="64" SizeY="64" SizeZ="{size_z}" SizeC="1" '
        f'SizeT="1" PhysicalSizeX="0.25" PhysicalSizeXUnit="µm">{planes}</Pixels></Image></OME>'
    ).encode()


@pytest.mark.parametrize(("dtype", "ome_type"), [("uint8", "uint8"), ("float32", "float")])
def test_bio_formats_ome_xml_is_updated_and_page_order_preserved(
    run_cli_checked, image_with_hot_pixel, dtype, ome_type
):
    stack = np.uint8([image_with_hot_pixel, image_with_hot_pixel - 20, image_with_hot_pixel - 40])
    text = build_ome_xml([("in.ome.tif", page) for page in (2, 0, 1)], "in.ome.tif", 3)
    tifffile.imwrite("in.ome.tif", stack, description=text, metadata=None, photometric="minisblack")
    run_cli_checked(f"despike in.ome.tif out.ome.tif --dtype {dtype}")
    with tifffile.TiffFile("out.ome.tif") as file:
        assert file.series[0].axes == "ZYX" and "FileName" not in file.ome_metadata
        assert 'XUnit="µm"' in file.ome_metadata and f' Type="{ome_type}"' in file.ome_metadata
        assert_array_equal(file.asarray()[:, IS_INLIER], stack[[2, 0, 1]][:, IS_INLIER])


def test_each_file_of_an_ome_set_keeps_only_its_page(run_cli_checked, image_with_hot_pixel):
    os.mkdir("raw")
    names = [f"z{k}.ome.tif" for k in range(3)]
    stack = np.uint8([image_with_hot_pixel, image_with_hot_pixel - 20, image_with_hot_pixel - 40])
    for name, page in zip(names, stack, strict=True):
        text = build_ome_xml([(other, 0) for other in names], name, 3)
        tifffile.imwrite(f"raw/{name}", page, description=text, metadata=None)
    run_cli_checked("despike raw clean")
    assert [Image.open(f"clean/{name}").n_frames for name in names] == [1, 1, 1]
    clean = tifffile.imread("clean/z0.ome.tif")
    assert_array_equal(clean[:, IS_INLIER], stack[:, IS_INLIER])
    os.remove("raw/z2.ome.tif")
    assert "OME-XML" in run_cli_checked("despike raw/z0.ome.tif raw/alone.tif")[1]
    assert_array_equal(tifffile.imread("raw/alone.tif"), clean[0])


@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ("ZCYX", {"photometric": "minisblack"}),
        ("ZCYX", {"imagej": True, "byteorder": ">"}),
        ("ZCYX", {"photometric": "minisblack", "truncate": True}),
        ("ZCYX", {"imagej": True, "truncate": True}),
        ("ZSYX", {"ome": True, "photometric": "rgb", "planarconfig": "separate"}),
    ],
)
def test_axes_and_descriptions_are_preserved(
    run_cli_checked, smooth_noisy_image, axes, options, caplog
):
    stack = np.uint8([[smooth_noisy_image, smooth_noisy_image + 9, smooth_noisy_image - 9]] * 2)
    labels = {"Labels": list("abcdef")} if "imagej" in options else {}
    tifffile.imwrite("in.tif", stack, metadata={"axes": axes} | labels, **options)
    run_cli_checked("despike in.tif out.tif")
    with tifffile.TiffFile("in.tif") as before, tifffile.TiffFile("out.tif") as after:
        assert after.series[0].axes == axes and after.imagej_metadata == before.imagej_metadata
        assert "truncate" in options or after.pages[0].description == before.pages[0].description
        assert_array_equal(after.asarray(), stack)
    assert not caplog.records


def test_nonstandard_tags_are_accepted(run_cli_checked, smooth_noisy_image):
    text = "ImageJ=1.54f\nunit=µm\n".encode("latin-1")
    tifffile.imwrite("unit.tif", np.uint8(smooth_noisy_image), description=text, metadata=None)
    pixels = np.uint8(np.dstack([smooth_noisy_image, np.full((64, 64), 255)]))
    tifffile.imwrite("extra.tif", pixels, planarconfig="contig", extrasamples=[2])
    with tifffile.TiffFile("extra.tif", mode="r+") as file:
        file.pages[0].tags[338].overwrite(999)
    run_cli_checked("despike unit.tif extra.tif clean")
    assert text in Path("clean/unit.tif").read_bytes()
    assert_array_equal(tifffile.imread("clean/extra.tif"), pixels)


@pytest.mark.parametrize("suffix", ["jpg", "tif", "png"])
def test_jpeg_exif_and_xmp_are_preserved(run_cli_checked, rgb_image, suffix):
    exif = Image.Exif()
    exif.update({274: 6, 34665: {33434: 0.25}, 34853: {1: "N"}})
    iptc = b"Photoshop 3.0\08BIM\4\4\0\0\0\0\0\x08\x1c\x02\x05\0\x03abc"
    segment = b"\xff\xed" + (len(iptc) + 2).to_bytes(2) + iptc
    Image.fromarray(rgb_image).save("in.jpg", exif=exif, xmp=b"<x:xmpmeta/>", extra=segment)
    errors = run_cli_checked(f"denoise in.jpg out.{suffix}")[1]
    assert (
        ("IPTC" in errors) == (suffix != "jpg") == (iptc not in Path(f"out.{suffix}").read_bytes())
    )
    with Image.open(f"out.{suffix}") as image:
        output_exif = image.getexif()
        assert (
            image.mode == "RGB" and image.info["xmp"] == b"<x:xmpmeta/>" and output_exif[274] == 6
        )
        assert_allclose(float(output_exif.get_ifd(34665)[33434]), 0.25)
        assert output_exif.get_ifd(34853) == {1: "N"} and 282 not in output_exif


@pytest.mark.parametrize("imagej", [False, True])
def test_large_stack_uses_bigtiff_or_imagej_layout(
    run_cli_checked, smooth_noisy_image, monkeypatch, imagej
):
    monkeypatch.setattr("jaxlpa._io.tiff_output._MAX_CLASSIC_BYTES", 9000)
    stack = np.uint8([smooth_noisy_image, smooth_noisy_image + 9, smooth_noisy_image - 9])
    tifffile.imwrite("in.tif", stack, imagej=imagej, photometric="minisblack")
    run_cli_checked("despike in.tif out.tif")
    with tifffile.TiffFile("out.tif") as file:
        assert (file.is_bigtiff, len(file.pages)) == ((False, 1) if imagej else (True, 3))
        assert_array_equal(file.asarray(), stack)
