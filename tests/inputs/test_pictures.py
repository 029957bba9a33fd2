import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from salcheck.errors import SalcheckError
from salcheck.inputs.data import DataTable, load_data
from salcheck.inputs.models import LoadedModel

RGB = np.random.default_rng(0).integers(0, 256, (20, 31, 3), dtype=np.uint8)
GREY = RGB[..., 0]


def save(base, name, pixels=RGB, **options):
    (base / name).parent.mkdir(parents=True, exist_ok=True)
    picture = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    picture.save(base / name, **options)


def load(base, model=None, **keys):
    return load_data(DataTable(**{"inputs": "p"} | keys), base, model)


def taking(channels, classes=2, **parts):
    layers = nn.Conv2d(channels, classes, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return LoadedModel(nn.Sequential(*layers), **parts)


def test_every_mode_gives_the_same_values(tmp_path):
    palette = Image.fromarray(255 - GREY)
    palette.putpalette([255 - value for value in range(256) for _ in range(3)])
    save(tmp_path, "p/grey.PNG", GREY)
    save(tmp_path, "p/palette.png", palette, transparency=bytes(range(256)))
    save(tmp_path, "p/rgba.png", np.dstack([GREY, GREY, GREY, RGB[..., 1]]))
    save(tmp_path, "p/alpha.png", np.dstack([GREY, RGB[..., 1]]))
    for suffix in ("png", "tif", "pgm"):
        save(tmp_path, f"p/deep.{suffix}", GREY.astype(np.uint16) * 257)
    for stray in (".DS_Store", "._grey.png", "Thumbs.db", "notes.txt"):
        (tmp_path / "p" / stray).write_text("stray")
    for channels in (1, 3):
        data = load(tmp_path, taking(channels))
        expected = np.broadcast_to(GREY / 255, (7, channels, 20, 31))
        np.testing.assert_allclose(data.inputs, expected, atol=1e-6)
        assert data.labels is None


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
def test_exif_rotation_is_applied(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    save(tmp_path, "p/a.png")
    save(tmp_path, f"p/b.{suffix}", np.rot90(RGB), exif=exif, lossless=True)
    upright, turned = load(tmp_path).inputs
    assert torch.equal(upright, turned)


@pytest.mark.parametrize("resize", [14, [13, 17]])
def test_resize_crop_and_normalization_match_torchvision(tmp_path, resize):
    T = pytest.importorskip("torchvision.transforms")
    pictures = [Image.fromarray(RGB), Image.fromarray(RGB.transpose(1, 0, 2)[:26])]
    for index, picture in enumerate(pictures):
        save(tmp_path, f"p/{index}.png", picture)
    with pytest.raises(SalcheckError, match=r"0\.png and 1\.png differ in size"):
        load(tmp_path)
    mean, std = [0.4, 0.5, 0.6], [0.1, 0.2, 0.3]
    steps = T.Compose([T.Resize(resize), T.CenterCrop(10), T.ToTensor(), T.Normalize(mean, std)])
    expected = torch.stack([steps(picture) for picture in pictures])
    keys = {"resize": resize, "crop": 10, "mean": mean, "std": std}
    torch.testing.assert_close(load(tmp_path, **keys).inputs, expected)
    np.save(tmp_path / "x.npy", RGB[None])
    torch.testing.assert_close(
        load(tmp_path, inputs="x.npy", scale=255, **keys).inputs, expected[:1]
    )


@pytest.mark.parametrize(
    ("folders", "model", "keys", "expected"),
    [
        (["cat", "dog"], None, {}, [0, 1]),
        (["cat", "dog"], None, {"classes": ["dog", "ant", "cat"]}, [2, 0]),
        (["10", "2"], None, {}, [10, 2]),
        (["A", "a"], taking(3), {}, [0, 1]),
        (
            ["Tiger_Cat", "tabby"],
            taking(3, class_names=["tabby, tabby cat", "tiger cat"]),
            {},
            [1, 0],
        ),
        (["test/dog", "train/cat", "train/dog"], None, {"split": "test"}, [1]),
    ],
)
def test_class_folders_map_to_the_models_indices(tmp_path, folders, model, keys, expected):
    for folder in folders:
        save(tmp_path, f"p/{folder}/a.png")
    assert load(tmp_path, model, **keys).labels.tolist() == expected


def test_an_image_folder_dataset_keeps_its_own_numbering(tmp_path):
    datasets = pytest.importorskip("torchvision.datasets")
    for folder in ("1", "10", "2"):
        save(tmp_path, f"p/{folder}/a.png")
    arguments = {"root": str(tmp_path / "p")}
    data = load(
        tmp_path, inputs=None, factory="torchvision.datasets:ImageFolder", arguments=arguments
    )
    assert data.labels.tolist() == datasets.ImageFolder(**arguments).targets


def test_wordnet_folders_map_to_imagenet(tmp_path):
    pytest.importorskip("timm")
    save(tmp_path, "p/n02123045/a.png")
    assert load(tmp_path, taking(3, 1000)).labels.tolist() == [281]


@pytest.mark.parametrize("names", [("2.png", "10.png"), ("2", "10"), ("C:\\p\\2.PNG", "p/10.png")])
def test_metadata_is_matched_by_file_name(tmp_path, names):
    for name in ("2", "10", "unlisted"):
        save(tmp_path, f"p/{name}.png")
    (tmp_path / "m.csv").write_text("File Name,label\n{},0\n{},1\n".format(*names))
    data = load(tmp_path, metadata="m.csv", labels="label")
    assert dict(zip(data.names, data.labels, strict=True)) == {"2.png": 0, "10.png": 1}
    with pytest.raises(SalcheckError, match=r"unlisted\.png has no label"):
        load(tmp_path, labels="m.csv")


def test_labels_in_a_doubtful_order_are_refused(tmp_path):
    save(tmp_path, "p/2.png")
    save(tmp_path, "p/10.png")
    np.save(tmp_path / "y.npy", [0, 1])
    with pytest.raises(SalcheckError, match="order is in doubt"):
        load(tmp_path, labels="y.npy")


def halve_and_crop(picture):
    pixels = np.array(picture, dtype=np.float32)[::2, ::2][2:8, 2:8]
    return torch.tensor(pixels).permute(2, 0, 1) / 50 - 3


@pytest.mark.parametrize("masks", ["m", "m.npy"])
@pytest.mark.parametrize(
    ("model", "keys"),
    [(None, {"resize": 10, "crop": 6}), (taking(3, preprocess=halve_and_crop), {})],
)
def test_masks_follow_the_pictures_resize_and_crop(tmp_path, masks, model, keys):
    mask = np.zeros((20, 20), dtype=np.uint8)
    mask[4:10, 8:] = 1
    save(tmp_path, "p/0/a.jpg", RGB[:, :20])
    save(tmp_path, "m/a_mask.png", mask)
    np.save(tmp_path / "m.npy", mask[None])
    expected = np.zeros((1, 6, 6), dtype=bool)
    expected[0, :3, 2:] = True
    np.testing.assert_array_equal(load(tmp_path, model, masks=masks, **keys).masks, expected)


def test_only_the_chosen_split_is_read_and_a_broken_picture_is_named(tmp_path):
    save(tmp_path, "p/test/a.png")
    save(tmp_path, "p/train/b.png")
    (tmp_path / "p/train/b.png").write_bytes((tmp_path / "p/test/a.png").read_bytes()[:200])
    assert load(tmp_path, split="test").names == ["test/a.png"]
    with pytest.raises(SalcheckError, match=r"cannot read the picture.*b\.png"):
        load(tmp_path, split="train")


def test_pictures_above_the_limits_are_refused(tmp_path):
    save(tmp_path, "p/a.png")
    with pytest.raises(SalcheckError, match="limit for an input"):
        load(tmp_path, resize=10_000)
    (tmp_path / "p/b.pbm").write_bytes(b"P4 13000 13000 ")
    with pytest.raises(SalcheckError, match=r"b\.pbm has more pixels than the limit"):
        load(tmp_path, resize=[8, 8])
