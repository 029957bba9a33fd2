import json
from importlib.metadata import version

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from salcheck.errors import SalcheckError
from salcheck.inputs.data import DataTable, load_data
from salcheck.inputs.hub import Preprocess
from salcheck.inputs.models import ModelTable, load_model
from salcheck.inputs.suite_file import SuiteFile
from salcheck.schema import validate

PICTURE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 50, 3), dtype=np.uint8))


def load(base, **keys):
    return load_model(validate(ModelTable, keys), base)


def test_a_factory_takes_arguments_and_weights(tmp_path):
    (tmp_path / "net.py").write_text("from torch import nn\ndef make(n): return nn.Linear(3, n)")
    saved = nn.Linear(3, 5)
    torch.save({"model": saved.state_dict()}, tmp_path / "w.pt")
    loaded = load(tmp_path, factory="net.py:make", arguments={"n": 5}, weights="w.pt")
    assert torch.equal(loaded.model.weight, saved.weight)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "either factory"),
        ({"factory": "torch.nn:Linear"}, "arguments ="),
        ({"factory": "builtins:dict"}, "returned a dict"),
        ({"factory": "torch.nn:ReLU", "weights": "no.pt"}, "model.weights: there is no file"),
        ({"hub": "./nowhere"}, "no file or folder"),
        ({"hub": "a/b", "arguments": {"trust_remote_code": True}}, "trust_remote_code"),
    ],
)
def test_faults_are_named(tmp_path, keys, message):
    with pytest.raises(SalcheckError, match=message):
        load(tmp_path, **keys)


def test_a_missing_extra_gives_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setattr("salcheck.inputs.hub.find_spec", lambda name: None)
    with pytest.raises(SalcheckError, match="pip install huggingface_hub"):
        load(tmp_path, hub="timm/resnet18.a1_in1k")


def test_a_timm_folder_brings_weights_preprocessing_and_names(tmp_path):
    timm = pytest.importorskip("timm")
    saved = timm.create_model("test_resnet", num_classes=3).eval()
    names = {"label_names": ["c", "a", "b"]}
    timm.models._hub.save_for_hf(saved, tmp_path / "m", names, safe_serialization=True)
    loaded = load(tmp_path, hub="m")
    expected = timm.data.create_transform(**timm.data.resolve_data_config(model=saved))(PICTURE)
    assert torch.equal(loaded.preprocess(PICTURE), expected)
    assert torch.equal(loaded.model(expected[None]), saved(expected[None]))
    assert loaded.class_names == ["c", "a", "b"]
    with pytest.raises(SalcheckError, match="head would be random"):
        load(tmp_path, hub="m", arguments={"num_classes": 7})


@pytest.fixture
def vit(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 16, "patch_size": 8}
    config = transformers.ViTConfig(
        num_hidden_layers=1, num_attention_heads=2, id2label={0: "dog", 1: "tabby, cat"}, **sizes
    )
    model = transformers.ViTForImageClassification(config).eval()
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16})
    model.save_pretrained(tmp_path / "whole")
    model.vit.save_pretrained(tmp_path / "headless")
    processor.save_pretrained(tmp_path / "whole")
    return model, processor


def test_a_transformers_folder_brings_weights_preprocessing_and_names(tmp_path, vit):
    saved, processor = vit
    (tmp_path / "pictures" / "Cat").mkdir(parents=True)
    PICTURE.save(tmp_path / "pictures" / "Cat" / "a.png")
    loaded = load(tmp_path, hub="whole")
    data = load_data(DataTable(inputs="pictures"), tmp_path, loaded)
    expected = processor(PICTURE, return_tensors="pt")["pixel_values"]
    assert torch.equal(data.inputs, expected)
    assert torch.equal(loaded.model(expected).logits, saved(expected).logits)
    assert data.labels.tolist() == [1]


def test_a_fresh_head_is_refused_unless_weights_supply_it(tmp_path, vit):
    with pytest.raises(SalcheckError, match=r"classifier\.weight.*head would be random"):
        load(tmp_path, hub="headless")
    with pytest.raises(SalcheckError, match="head would be random"):
        load(tmp_path, hub="whole", arguments={"num_labels": 5})
    torch.save(vit[0].state_dict(), tmp_path / "tuned.pt")
    for weights in ("tuned.pt", "whole/model.safetensors"):
        loaded = load(tmp_path, hub="headless", weights=weights)
        torch.testing.assert_close(loaded.model.state_dict(), vit[0].state_dict())


def test_code_in_a_model_folder_is_not_run(tmp_path):
    pytest.importorskip("transformers")
    config = {"model_type": "homemade", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(SalcheckError, match="never runs"):
        load(tmp_path, hub=".")
    assert not (tmp_path / "ran").exists()


def test_a_pickle_in_a_timm_folder_is_not_run(tmp_path):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    timm = pytest.importorskip("timm")
    saved = timm.create_model("test_resnet")
    timm.models._hub.save_for_hf(saved, tmp_path / "m", safe_serialization=False)
    torch.save(Touch(), tmp_path / "m/pytorch_model.bin")
    with pytest.raises(SalcheckError, match="never runs"):
        load(tmp_path, hub="m")
    assert not (tmp_path / "ran").exists()


@pytest.fixture
def snapshots(tmp_path, monkeypatch):
    """The folders of two revisions of lab/net in a download cache, with the network off."""
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    # transformers 4 copies that place when it is imported.
    monkeypatch.setattr(
        "transformers.utils.hub.TRANSFORMERS_CACHE", constants.HF_HUB_CACHE, raising=False
    )
    repository, commits = tmp_path / "cache/models--lab--net", {"main": "a" * 40, "v1": "b" * 40}
    (repository / "refs").mkdir(parents=True)
    for name, commit in commits.items():
        (repository / "refs" / name).write_text(commit)
    return [repository / "snapshots" / commit for commit in commits.values()]


def test_a_revision_reaches_weights_and_processor(tmp_path, vit, snapshots):
    saved, processor = vit
    for folder, mean in zip(snapshots, (0.5, 0.1), strict=True):
        nn.init.constant_(saved.classifier.bias, mean)
        processor.image_mean = [mean] * 3
        saved.save_pretrained(folder)
        processor.save_pretrained(folder)
    loaded = load(tmp_path, hub="lab/net", arguments={"revision": "v1"})
    assert torch.equal(loaded.model.classifier.bias, saved.classifier.bias)
    expected = processor(PICTURE, return_tensors="pt")["pixel_values"][0]
    assert torch.equal(loaded.preprocess(PICTURE), expected)
    assert load(tmp_path, hub="lab/net").model.classifier.bias.tolist() == [0.5, 0.5]


def test_a_revision_reaches_a_timm_model_whose_names_are_a_dict(tmp_path, snapshots):
    timm = pytest.importorskip("timm")
    for folder, names in zip(snapshots, (list("xyz"), {2: "c", 0: "a"}), strict=True):
        saved = timm.create_model("test_resnet", num_classes=3)
        timm.models._hub.save_for_hf(saved, folder, {"label_names": names}, safe_serialization=True)
    loaded = load(tmp_path, hub="lab/net", arguments={"revision": "v1"})
    assert torch.equal(loaded.model.fc.weight, saved.fc.weight)
    assert loaded.class_names == ["a", "LABEL_1", "c"]
    with pytest.raises(SalcheckError, match='Write hub = "timm/test_resnet"'):
        load(tmp_path, hub="test_resnet", arguments={"revision": "v1"})


def test_an_image_processor_nested_in_a_processor_is_used(tmp_path, vit):
    _, processor = vit
    (tmp_path / "whole/preprocessor_config.json").unlink()
    (tmp_path / "whole/processor_config.json").write_text("{}")
    assert load(tmp_path, hub="whole").preprocess is None
    nested = {"image_processor": json.loads(processor.to_json_string())}
    (tmp_path / "whole/processor_config.json").write_text(json.dumps(nested))
    expected = processor(PICTURE, return_tensors="pt")["pixel_values"][0]
    assert torch.equal(load(tmp_path, hub="whole").preprocess(PICTURE), expected)


@pytest.mark.parametrize("hub", ["whole", "timm"])
def test_a_models_own_preprocessing_keeps_16_bits(tmp_path, vit, hub):
    timm = pytest.importorskip("timm")
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), tmp_path / "timm")
    (tmp_path / "p").mkdir()
    ramp = np.add.outer(np.arange(40), 2 * np.arange(50))
    pictures = ramp.astype(np.uint8), (ramp * 257).astype(np.uint16), (ramp * 257 + 50).astype("u2")
    for index, pixels in enumerate(pictures):
        Image.fromarray(pixels).save(tmp_path / f"p/{index}.png")
    loaded = load(tmp_path, hub=hub)
    if hub == "whole" and version("transformers").startswith("4."):  # It resizes through Pillow.
        with pytest.raises(SalcheckError, match="would cut it to 8 bits"):
            load_data(DataTable(inputs="p"), tmp_path, loaded)
        return
    shallow, deep, lighter = load_data(DataTable(inputs="p"), tmp_path, loaded).inputs
    black, white = (loaded.preprocess(Image.new("L", (9, 9), value)) for value in (0, 255))
    level = (white - black)[0].mean() / 255
    torch.testing.assert_close(deep, shallow, rtol=0, atol=1.5 * level)
    torch.testing.assert_close((lighter - deep)[0].mean(), level * 50 / 257, rtol=0.1, atol=0)


def test_preprocessing_that_would_cut_to_8_bits_is_refused():
    preprocess = Preprocess(lambda values: (values * 255).round(), 3)
    with pytest.raises(SalcheckError, match="would cut it to 8 bits"):
        preprocess(torch.rand(1, 8, 8))


def test_none_passes_none_so_that_torchvision_downloads_nothing(tmp_path, monkeypatch):
    segmentation = pytest.importorskip("torchvision.models.segmentation")
    monkeypatch.delattr("torchvision.models._api.load_state_dict_from_url")
    saved = segmentation.lraspp_mobilenet_v3_large(num_classes=3, weights_backbone=None)
    torch.save(saved.state_dict(), tmp_path / "w.pt")
    keys = {
        "factory": "torchvision.models.segmentation:lraspp_mobilenet_v3_large",
        "arguments": {"num_classes": 3},
        "weights": "w.pt",
    }
    loaded = load(tmp_path, none="weights_backbone", **keys)
    torch.testing.assert_close(loaded.model.state_dict(), saved.state_dict())
    with pytest.raises(SalcheckError, match="'num_classes' is in both"):
        load(tmp_path, none=["num_classes"], **keys)


def two_shapes(base):
    (base / "p").mkdir()
    pictures = [PICTURE, PICTURE.rotate(90, expand=True)]
    for index, picture in enumerate(pictures):
        picture.save(base / f"p/{index}.png")
    return pictures


def by_torchvision(pictures, mean, std):
    from torchvision import transforms as t

    steps = t.Compose([t.Resize(36), t.CenterCrop(32), t.ToTensor(), t.Normalize(mean, std)])
    return torch.stack([steps(picture) for picture in pictures])


def test_a_detector_takes_its_size_from_the_suite_and_keeps_its_normalization(tmp_path):
    transformers = pytest.importorskip("transformers")
    backbone = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    if version("transformers").startswith("4."):  # Its default backbone is timm's.
        sizes |= {"backbone": None, "use_timm_backbone": False, "use_pretrained_backbone": False}
    config = transformers.DetrConfig(
        backbone_config=backbone, d_model=16, num_queries=3, id2label={0: "ant", 1: "bee"}, **sizes
    )
    saved = transformers.DetrForObjectDetection(config).eval()
    saved.save_pretrained(tmp_path / "m")
    mean, std = [0.1, 0.2, 0.3], [0.4, 0.5, 0.6]
    transformers.DetrImageProcessor(image_mean=mean, image_std=std).save_pretrained(tmp_path / "m")
    expected = by_torchvision(two_shapes(tmp_path), mean, std)
    (tmp_path / "s.toml").write_text(
        '[model]\nhub = "m"\n[data]\ninputs = "p"\nresize = 36\ncrop = 32\n'
    )
    file = SuiteFile.find(tmp_path / "s.toml")
    data = file.load(file.keys.data)
    assert (file.task, data.class_names) == ("detection", ["ant", "bee"])
    torch.testing.assert_close(data.inputs, expected)
    torch.testing.assert_close(file.model.model(expected).logits, saved(expected).logits)
    with pytest.raises(SalcheckError, match="Set resize"):
        file.load(DataTable(inputs="p"))


def test_a_segmenter_settles_its_task(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.SegformerConfig(
        depths=[1] * 4, hidden_sizes=[8] * 4, num_attention_heads=[1] * 4, decoder_hidden_size=8
    )
    config.id2label = {0: "sky", 1: "road"}
    saved = transformers.SegformerForSemanticSegmentation(config).eval()
    saved.save_pretrained(tmp_path / "m")
    loaded, inputs = load(tmp_path, hub="m"), torch.rand(1, 3, 32, 32)
    assert (loaded.task, loaded.class_names) == ("segmentation", ["sky", "road"])
    torch.testing.assert_close(loaded.model(inputs).logits, saved(inputs).logits)


@pytest.mark.parametrize(
    ("problem", "task"),
    [(None, None), ("regression", "regression"), ("multi_label_classification", "multilabel")],
)
def test_a_problem_type_settles_the_task(tmp_path, vit, problem, task):
    vit[0].config.problem_type = problem
    vit[0].save_pretrained(tmp_path / "m")
    assert load(tmp_path, hub="m").task == task


@pytest.mark.parametrize("hub", ["headless", "whole"])
def test_an_embedding_takes_the_backbone_and_no_fresh_pooler(tmp_path, vit, hub):
    with pytest.raises(SalcheckError, match='task = "embedding"'):
        load(tmp_path, hub="headless")
    loaded, inputs = (
        load_model(ModelTable(hub=hub), tmp_path, "embedding"),
        torch.rand(1, 3, 16, 16),
    )
    output = loaded.model(inputs)
    torch.testing.assert_close(output.last_hidden_state, vit[0].vit(inputs).last_hidden_state)
    assert output.pooler_output is None and loaded.class_names is None


def test_a_timm_backbone_is_for_embeddings_only(tmp_path):
    timm = pytest.importorskip("timm")
    saved = timm.create_model("test_resnet", num_classes=0).eval()
    timm.models._hub.save_for_hf(saved, tmp_path / "m", safe_serialization=True)
    with pytest.raises(SalcheckError, match='task = "embedding"'):
        load(tmp_path, hub="m")
    loaded = load_model(ModelTable(hub="m"), tmp_path, "embedding")
    statistics = saved.pretrained_cfg["mean"], saved.pretrained_cfg["std"]
    expected = by_torchvision(two_shapes(tmp_path), *statistics)
    data = load_data(DataTable(inputs="p", resize=36, crop=32), tmp_path, loaded)
    torch.testing.assert_close(data.inputs, expected)
    torch.testing.assert_close(loaded.model(expected), saved(expected))
