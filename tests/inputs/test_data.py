import pickle
import sys
import zipfile

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from salcheck.data.arrays import RowReader, as_tensor
from salcheck.errors import SalcheckError
from salcheck.inputs.arrays import as_array
from salcheck.inputs.data import DataTable, groups_by_split, load_data
from salcheck.inputs.models import LoadedModel
from salcheck.schema import validate

VALUES = np.random.default_rng(0).random((4, 6, 7, 3))


def load(base, x=None, model=None, seed=0, **keys):
    if x is not None:
        np.save(base / "x.npy", x)
        keys["inputs"] = "x.npy"
    if isinstance(keys.get("labels"), np.ndarray):
        np.save(base / "y.npy", keys["labels"])
        keys["labels"] = "y.npy"
    model = LoadedModel(model) if isinstance(model, nn.Module) else model
    return load_data(validate(DataTable, keys), base, model, seed)


def classifier(first, axes=2):
    pool = [nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d, nn.AdaptiveAvgPool3d][axes - 1]
    return nn.Sequential(first, pool(1), nn.Flatten())


@pytest.mark.parametrize(
    ("stored", "model", "expected"),
    [
        (VALUES, classifier(nn.Conv2d(3, 2, 3)), VALUES.transpose(0, 3, 1, 2)),
        (VALUES, classifier(nn.Conv3d(1, 2, 3), 3), VALUES[:, None]),
        (VALUES[..., 0], classifier(nn.Conv2d(1, 2, 3)), VALUES[:, None, ..., 0]),
        (VALUES[..., 0], classifier(nn.Conv1d(6, 2, 3), 1), VALUES[..., 0]),
        (VALUES[..., 0], classifier(nn.Conv1d(7, 2, 3), 1), VALUES[..., 0].transpose(0, 2, 1)),
        (VALUES[..., 0].astype(">f8"), None, VALUES[..., 0]),
        (VALUES[:, 0, :, 0], nn.Linear(7, 2), VALUES[:, 0, :, 0]),
    ],
)
def test_the_model_settles_the_layout(tmp_path, stored, model, expected):
    assert torch.equal(load(tmp_path, stored, model).inputs, torch.tensor(expected).float())
    assert model is None or model.training


@pytest.mark.parametrize("model", [None, nn.Sequential(nn.Flatten(), nn.Linear(126, 2))])
def test_a_layout_in_doubt_needs_the_setting(tmp_path, model):
    with pytest.raises(SalcheckError, match='layout = "channels_last"'):
        load(tmp_path, VALUES, model)
    assert load(tmp_path, VALUES, model, layout="channels_last").inputs.shape == (4, 3, 6, 7)


def test_uint8_needs_a_scale(tmp_path):
    stored = (VALUES * 255).astype(np.uint8).transpose(0, 3, 1, 2)
    with pytest.raises(SalcheckError, match="scale = 255"):
        load(tmp_path, stored)
    data = load(tmp_path, stored, scale=255, mean=[0.1, 0.2, 0.3], std=0.5)
    expected = (stored / 255 - np.reshape([0.1, 0.2, 0.3], (3, 1, 1))) / 0.5
    np.testing.assert_allclose(data.inputs, expected, atol=1e-6)


def test_npz_arrays_are_found_by_name(tmp_path):
    np.savez(tmp_path / "d.npz", X=np.eye(3), y=[2, 0, 1], age=[5.0, 6, 7])
    data = load(tmp_path, inputs="d.npz", labels="d.npz", extra_inputs={"years": "d.npz:age"})
    assert (data.inputs.tolist(), data.labels.tolist()) == (np.eye(3).tolist(), [2, 0, 1])
    assert data.extra_inputs["years"].tolist() == [5, 6, 7]
    with pytest.raises(SalcheckError, match="X, y, age"):
        load(tmp_path, inputs="d.npz", masks="d.npz")


def test_large_data_streams_and_pickles_as_a_path(tmp_path, monkeypatch):
    monkeypatch.setattr("salcheck.inputs.rows.KEPT_BYTES", 1000)
    stored = np.random.default_rng(0).random((50, 1, 30, 30), dtype=np.float32)
    data = load(tmp_path, stored, masks="x.npy", limit=20)
    assert len(pickle.dumps(data.inputs)) < 2 * stored[0].nbytes
    batches = DataLoader(pickle.loads(pickle.dumps(data.inputs)), batch_size=7)
    np.testing.assert_array_equal(torch.cat(list(batches)), stored[data.ids])
    np.testing.assert_array_equal(data.masks[3], stored[data.ids[3], 0] > 0.5)


@pytest.mark.parametrize(
    ("labels", "keys"),
    [
        (np.array([1.0, 0.0, 2.0]), {}),
        (np.array([[1], [0], [2]]), {}),
        (np.eye(3)[[1, 0, 2]], {}),
        (np.array(["b", "a", "c"]), {}),
        (np.array([b"x", b"Z", b"y"]), {"classes": ["z", "x", "y"]}),
        (np.array([2, 1, 3]), {"classes": [1, 2, 3]}),
        (np.array([2.0, 1.0, 3.0]), {"classes": [1, 2, 3]}),
        (np.array([1, 0, 2]), {"classes": ["p", "q", "r"]}),
    ],
)
def test_forms_of_labels(tmp_path, labels, keys):
    data = load(tmp_path, np.eye(3), nn.Linear(3, 3), labels=labels, **keys)
    assert data.labels.tolist() == [1, 0, 2]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"labels": np.array([0, 1])}, "2 rows, but there are 3 samples"),
        ({"labels": np.array([1, 2, 3])}, "3 is not a class.*0 to 2"),
        ({"labels": np.array([0, np.nan, 1])}, "sample 1 has no label"),
        ({"labels": np.array(["a", "c", "c"])}, "2 classes.*the model has 3"),
        ({"labels": np.array([{}, {}, {}])}, "never unpickles"),
        ({"split": "test"}, "metadata ="),
        ({"scale": 1 / 255}, "write 255"),
        ({"resize": 8}, "`resize` is for pictures"),
        ({"mean": [1, 2]}, "2 values"),
    ],
)
def test_faults_are_named(tmp_path, keys, message):
    with pytest.raises(SalcheckError, match=message):
        load(tmp_path, np.eye(3), nn.Linear(3, 3), **keys)


def test_metadata_is_matched_by_its_index_column(tmp_path):
    (tmp_path / "m.csv").write_text("Index,Scene ID,split\n3,c,Test\n0,a,train\n1,b,test\n")
    keys = {"metadata": "m.csv", "split": "TEST", "group": "scene_id"}
    data = load(tmp_path, np.eye(4), **keys)
    assert (data.inputs.argmax(1).tolist(), data.groups.tolist()) == ([1, 3], ["b", "c"])
    table = DataTable(inputs="x.npy", **keys)
    assert groups_by_split(table, tmp_path) == {"train": {"a"}, "test": {"b", "c"}}
    with pytest.raises(SalcheckError, match=r"line 2: the index '3'.*0 to 2"):
        load(tmp_path, np.eye(3), **keys)


def test_limit_spreads_over_classes_and_keeps_groups_whole(tmp_path):
    rows = np.arange(120)
    frame = pd.DataFrame({"scene": rows // 2, "label": np.digitize(rows, [100, 110])})
    frame.to_csv(tmp_path / "m.csv", index=False)
    keys = {"x": rows[:, None], "metadata": "m.csv", "labels": "label", "group": "scene"}
    data = load(tmp_path, limit=13, **keys)
    assert np.bincount(data.labels).tolist() == [4, 4, 4]
    assert set(np.unique(data.groups, return_counts=True)[1]) == {2}
    assert data.inputs[:, 0].tolist() == data.ids.tolist()
    assert set(data.ids) < set(load(tmp_path, limit=20, **keys).ids)
    assert set(data.ids) != set(load(tmp_path, limit=13, seed=1, **keys).ids)
    with pytest.raises(SalcheckError, match="smallest has 2"):
        load(tmp_path, limit=1, **keys)


FACTORIES = """
import torch

class Counting(torch.utils.data.Dataset):
    classes = ["cat", "dog"]
    def __init__(self, readable=100, noise=0):
        self.readable, self.noise = readable, noise
    def __len__(self):
        return 100
    def __getitem__(self, index):
        assert index < self.readable
        return index + self.noise * torch.rand(3), torch.tensor(int(index >= 90))

def split():
    return {"inputs": Counting(readable=5), "metadata": {"split": ["test"] * 5 + ["train"] * 95}}

def misspelt():
    return {"inputs": torch.ones(2, 2), "lables": [0, 1]}
"""


@pytest.fixture
def base(tmp_path):
    (tmp_path / "d.py").write_text(FACTORIES)
    return tmp_path


def test_a_datasets_own_labels_guide_the_limit(base):
    data = load(base, factory="d.py:Counting", limit=6)
    assert (data.labels.tolist(), data.class_names) == ([0, 0, 0, 1, 1, 1], ["cat", "dog"])
    assert data.inputs[:, 0].tolist() == data.ids.tolist()


def test_a_datasets_classes_are_renumbered_to_the_models(base):
    model = LoadedModel(nn.Linear(3, 3), class_names=["dog", "ant", "cat"])
    assert load(base, model=model, factory="d.py:Counting", limit=2).labels.tolist() == [2, 0]


def test_other_splits_are_not_read(base):
    assert load(base, factory="d.py:split", split="test", limit=4).inputs.shape == (4, 3)


def test_faults_of_a_factory_are_named(base, monkeypatch):
    with pytest.raises(SalcheckError, match="Did you mean 'labels'"):
        load(base, factory="d.py:misspelt")
    monkeypatch.setattr("salcheck.inputs.rows.KEPT_BYTES", 100)
    with pytest.raises(SalcheckError, match="augmentation"):
        load(base, factory="d.py:Counting", arguments={"noise": 1})


def test_an_npz_array_above_the_limit_is_refused_from_its_stated_size(tmp_path):
    np.savez_compressed(tmp_path / "d.npz", x=np.eye(3))
    with zipfile.ZipFile(tmp_path / "d.npz", "a") as archive:
        archive.writestr("huge.npy", b"never read")
        archive.getinfo("huge.npy").file_size = 4 * 2**30 + 1
    assert load(tmp_path, inputs="d.npz:x").inputs.tolist() == np.eye(3).tolist()
    with pytest.raises(SalcheckError, match=r"'huge' in d\.npz unpacks to 4,294,967,297.*\.npy"):
        load(tmp_path, inputs="d.npz:huge")


EXITING = """
import sys, torch

class Exiting:
    def __init__(self, at):
        self.stop = lambda place: place == at and sys.exit()
        self.stop("init")
    def __len__(self):
        return self.stop("length") or 4
    def __getitem__(self, index):
        return self.stop("item") or torch.ones(3)
    classes = property(lambda self: self.stop("classes"))
    targets = property(lambda self: self.stop("targets") or None)
"""


@pytest.mark.parametrize("at", ["init", "length", "item", "classes", "targets"])
def test_an_exit_in_a_factory_or_its_data_set_is_an_error(tmp_path, at):
    (tmp_path / "d.py").write_text(EXITING)
    with pytest.raises(SalcheckError, match=r"it called sys\.exit\(\)"):
        load(tmp_path, factory="d.py:Exiting", arguments={"at": at}, limit=2)


def test_an_exit_in_a_data_set_given_in_python_is_an_error():
    class Exiting(list):
        def __getitem__(self, index):
            return torch.ones(3) if index < 2 else sys.exit(0)

    with pytest.raises(SalcheckError, match=r"inputs: sample 2: it called sys\.exit\(0\)"):
        RowReader(Exiting(range(4)))


def test_tensor_subclasses_become_plain():
    class Sticky(torch.Tensor):
        def numpy(self):
            raise NotImplementedError

    plain = torch.arange(6.0).reshape(2, 3)
    tagged = plain.clone().requires_grad_().as_subclass(Sticky)
    for read in (as_tensor(tagged), RowReader(tagged).read(np.arange(2))):
        assert type(read) is torch.Tensor and torch.equal(read, plain)
    assert as_array(tagged).tolist() == plain.tolist()


def test_valid_is_read_apart_from_masks(tmp_path):
    stored = VALUES.transpose(0, 3, 1, 2)
    np.savez(tmp_path / "d.npz", x=stored, mask=stored[:, 0] > 0.3, valid=stored[:, 1:2] > 0.6)
    (tmp_path / "d.py").write_text(
        "import numpy\ndef make(file):\n    d = numpy.load(file)\n"
        "    return {'inputs': d['x'], 'masks': d['mask'], 'valid': d['valid']}"
    )
    for keys in (
        {"inputs": "d.npz", "masks": "d.npz", "valid": "d.npz"},
        {"factory": "d.py:make", "arguments": {"file": str(tmp_path / "d.npz")}},
    ):
        data = load(tmp_path, limit=3, **keys)
        np.testing.assert_array_equal(data.masks, stored[data.ids, 0] > 0.3)
        np.testing.assert_array_equal(data.valid, stored[data.ids, 1] > 0.6)
    assert load(tmp_path, inputs="d.npz").valid is None
    with pytest.raises(SalcheckError, match=r"data\.valid: .*shape \[3, 6, 7\]"):
        load(tmp_path, inputs="d.npz", valid="d.npz:x")
