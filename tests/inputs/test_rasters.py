import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from torch import nn
from torch.nn.functional import interpolate

from salcheck.errors import SalcheckError
from salcheck.inputs.data import DataTable, load_data
from salcheck.inputs.models import LoadedModel

BANDS = np.random.default_rng(0).integers(0, 65536, (8, 10, 14), dtype=np.uint16)
PIXELS = BANDS.transpose(1, 2, 0)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "p").mkdir()
    (tmp_path / "m").mkdir()
    return tmp_path / "p"


def load(folder, channels=None, axes=2, **keys):
    conv, pool = (
        (nn.Conv2d, nn.AdaptiveAvgPool2d) if axes == 2 else (nn.Conv3d, nn.AdaptiveAvgPool3d)
    )
    model = channels and LoadedModel(nn.Sequential(conv(channels, 2, 1), pool(1), nn.Flatten()))
    return load_data(DataTable(inputs=folder.name, **keys), folder.parent, model)


def assert_holds(data, expected):
    np.testing.assert_allclose(data.inputs, [expected], rtol=0, atol=3e-7)


def write_png(path, pixels):
    """By the specification, so that no codec is tested against itself."""

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    height, width, bands = pixels.shape
    header = struct.pack(">IIBBxxx", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[bands])
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    chunks = b"IHDR" + header, b"IDAT" + rows, b"IEND"
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks)))


@pytest.mark.parametrize(("bands", "kept"), [(1, 1), (2, 1), (2, 2), (3, 3), (4, 3), (4, 4)])
def test_a_png_keeps_16_bits_and_alpha_only_if_the_model_takes_it(folder, bands, kept):
    write_png(folder / "a.png", PIXELS[..., :bands])
    assert_holds(load(folder, kept), BANDS[:kept] / 65535)


@given(
    bands=st.integers(2, 8),
    dtype=st.sampled_from(["u1", "<u2", ">u2", "i2", "u4", "f4", "f8"]),
    planar=st.booleans(),
    rgb=st.booleans(),
    compression=st.sampled_from([None, "lzw", "zlib"]),
)
def test_a_tiff_keeps_every_value(tmp_path_factory, bands, dtype, planar, rgb, compression):
    folder = tmp_path_factory.mktemp("tiles")
    values = (BANDS[:bands] // (1 if dtype != "u1" else 256)).astype(dtype)
    tifffile.imwrite(
        folder / "a.tif",
        values if planar else values.transpose(1, 2, 0),
        photometric="rgb" if rgb and bands > 2 else "minisblack",
        planarconfig="separate" if planar else "contig",
        compression=compression,
    )
    np.testing.assert_array_equal(load(folder, bands, scale=1).inputs, [values])


def write_appended(path):
    for band in BANDS:
        tifffile.imwrite(path, band, append=True)


def write_with_pillow(path):
    first, *rest = map(Image.fromarray, BANDS)
    first.save(path, save_all=True, append_images=rest)


def write_with_thumbnail(path):
    tifffile.imwrite(path, BANDS)
    tifffile.imwrite(path, BANDS[0, ::2, ::2], append=True, subfiletype=1)


STACKS = {
    "pages": lambda path: tifffile.imwrite(path, BANDS),
    "appended": write_appended,
    "pillow": write_with_pillow,
    "thumbnail": write_with_thumbnail,
    "imagej": lambda path: tifffile.imwrite(path, BANDS, imagej=True, metadata={"axes": "ZYX"}),
    "ome": lambda path: tifffile.imwrite(path, BANDS, ome=True, metadata={"axes": "ZYX"}),
}


@pytest.mark.parametrize("write", STACKS.values(), ids=STACKS)
def test_the_model_settles_whether_pages_are_bands_or_slices(folder, write):
    write(folder / "a.tif")
    assert_holds(load(folder, 8), BANDS / 65535)
    assert_holds(load(folder, 1, axes=3), BANDS[None] / 65535)
    with pytest.raises(SalcheckError, match="8 bands, but the model takes 1"):
        load(folder, 1)


def test_channels_of_a_hyperstack_come_first(folder):
    values = BANDS.reshape(4, 2, 10, 14)
    tifffile.imwrite(folder / "a.tif", values, imagej=True, metadata={"axes": "ZCYX"})
    assert_holds(load(folder, 2, axes=3), values.swapaxes(0, 1) / 65535)
    with pytest.raises(SalcheckError, match="several pages, but the model takes one picture"):
        load(folder, 3)


@pytest.mark.parametrize(
    ("stored", "options"),
    [(BANDS, {}), (PIXELS, {}), (PIXELS, {"photometric": "minisblack", "planarconfig": 1})],
)
def test_bands_and_masks_are_resized_and_cropped_as_by_torch(folder, stored, options):
    tifffile.imwrite(folder / "a.tif", stored, **options)
    mask = np.zeros((10, 14, 3), np.uint16)
    mask[:4, 6:, 1] = 1
    write_png(folder.parent / "m/a.png", mask)
    data = load(folder, 8, resize=[5, 7], crop=3, masks="m", valid="m")
    whole = torch.tensor(BANDS[None] / 65535)
    resized = interpolate(whole, (5, 7), mode="bilinear", antialias=True)
    assert_holds(data, resized[0, :, 1:4, 2:5].numpy())
    assert data.masks.tolist() == data.valid.tolist() == [[[0, 1, 1], [0, 0, 0], [0, 0, 0]]]


def test_a_stack_of_slices_has_a_stack_as_its_mask(folder):
    tifffile.imwrite(folder / "a.tif", BANDS)
    tifffile.imwrite(folder.parent / "m/a.tif", (BANDS > 30000).astype(np.uint8))
    data = load(folder, 1, axes=3, crop=[6, 8], masks="m")
    np.testing.assert_array_equal(data.masks, [BANDS[:, 2:8, 3:11] > 30000])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_as_by_pillow(folder, orientation):
    tifffile.imwrite(folder / "a.tif", PIXELS[..., :3], extratags=[(274, 3, 1, orientation)])
    red = Image.fromarray(BANDS[0])
    red.getexif()[274] = orientation
    expected = np.asarray(ImageOps.exif_transpose(red))
    np.testing.assert_array_equal(load(folder, scale=1).inputs[0, 0], expected)


def test_deep_colour_turns_grey_as_by_pillow(folder):
    colour = (PIXELS[..., :3] // 256).astype(np.uint8)
    write_png(folder / "a.png", colour.astype(np.uint16) * 257)
    expected = np.asarray(Image.fromarray(colour).convert("L")) / 255
    np.testing.assert_allclose(load(folder, 1).inputs[0, 0], expected, atol=0.51 / 255)


@pytest.mark.parametrize("suffix", ["ppm", "jp2", "avif"])
def test_depth_that_would_be_lost_is_refused(folder, suffix):
    colour, path = np.ascontiguousarray(PIXELS[..., :3]), folder / f"a.{suffix}"
    Image.fromarray((colour // 256).astype(np.uint8)).save(path)
    assert load(folder).inputs.shape == (1, 3, 10, 14)
    encode = {
        "ppm": lambda: b"P6 14 10 65535\n" + colour.astype(">u2").tobytes(),
        "jp2": lambda: imagecodecs.jpeg2k_encode(colour),
        "avif": lambda: imagecodecs.avif_encode(colour // 64, bitspersample=10),
    }
    path.write_bytes(encode[suffix]())
    with pytest.raises(SalcheckError, match=r"only 8 of its bits.*PNG or TIFF"):
        load(folder)


def test_faults_are_named(folder):
    tifffile.imwrite(folder / "a.tif", BANDS.astype(np.float32))
    with pytest.raises(SalcheckError, match=r"float32\. Set `scale`"):
        load(folder)
    tifffile.imwrite(folder / "b.tif", BANDS[:5])
    with pytest.raises(SalcheckError, match=r"a\.tif and b\.tif differ in their number of pages"):
        load(folder, scale=1)
    tifffile.imwrite(folder / "b.tif", BANDS, compression="zlib")
    with tifffile.TiffFile(folder / "b.tif") as tiff:
        start = tiff.pages[0].dataoffsets[0]
    with (folder / "b.tif").open("r+b") as file:
        file.seek(start)
        file.write(b"damaged")
    with pytest.raises(SalcheckError, match=r"cannot read the picture.*b\.tif"):
        load(folder, scale=1)


def test_bands_count_towards_the_limit_which_the_header_decides(folder, monkeypatch):
    monkeypatch.setattr("salcheck.inputs.pictures.MAX_PIXELS", 10 * 14)
    tifffile.imwrite(folder / "a.tif", PIXELS[..., :4])
    assert_holds(load(folder, 4), BANDS[:4] / 65535)
    tifffile.imwrite(folder / "a.tif", BANDS[:5])
    monkeypatch.delattr(tifffile.TiffPageSeries, "asarray")
    with pytest.raises(SalcheckError, match="more pixels than the limit"):
        load(folder)
