import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_diabetes
from torch import nn

from salcheck.data.arrays import RowReader
from salcheck.errors import SalcheckError
from salcheck.inputs.data import DataTable, load_data
from salcheck.inputs.models import LoadedModel
from salcheck.inputs.suite_file import SuiteFile
from salcheck.schema import validate


def load(base, model=None, task=None, explained=None, **keys):
    """Arrays among the keys are saved as files, and text of several lines as a table."""
    for key, value in keys.items():
        if isinstance(value, np.ndarray):
            np.save(base / f"{key}.npy", value)
            keys[key] = f"{key}.npy"
        elif isinstance(value, str) and "\n" in value:
            (base / f"{key}.csv").write_text(value)
            keys[key] = f"{key}.csv"
    table = validate(DataTable, keys)
    return load_data(table, base, model and LoadedModel(model), task=task, explained=explained)


@pytest.mark.parametrize("labels", ["dose", "inputs.csv:dose"])
@pytest.mark.parametrize("text", ["a;dose\n1;0,5\n2;-3\n3;1,25\n", "a,dose\n1,.5\n2,-3\n3,1.25\n"])
def test_real_numbers_stay_numbers_and_are_no_features(tmp_path, text, labels):
    data = load(tmp_path, nn.Linear(1, 2), inputs=text, labels=labels)
    assert (data.labels.tolist(), data.feature_names) == ([0.5, -3, 1.25], ["a"])


@pytest.mark.parametrize("text", ["age;y\n1;1.250\n2;2.500\n", "age;y\n0.5;1,250\n2;2,500\n"])
def test_a_label_whose_mark_is_in_doubt_needs_the_setting(tmp_path, text):
    keys = {"inputs": np.eye(2), "metadata": text, "labels": "y"}
    with pytest.raises(SalcheckError, match="decimals or thousands"):
        load(tmp_path, **keys)
    found = {tuple(load(tmp_path, decimal=mark, **keys).labels) for mark in ".,"}
    assert found == {(1.25, 2.5), (1250, 2500)}


@pytest.mark.parametrize(("outputs", "task"), [(1, None), (2, "regression")])
def test_whole_targets_of_a_regression_are_not_classes(tmp_path, outputs, task):
    frame = load_diabetes(as_frame=True).frame
    model, keys = nn.Linear(10, outputs), {"inputs": frame.to_csv(index=False), "limit": 40}
    data = load(tmp_path, model, task, labels="target", **keys)
    assert data.labels.tolist() == frame["target"][data.ids].tolist()
    assert data.ids.tolist() == load(tmp_path, model, ignore="target", **keys).ids.tolist()


def test_limit_spreads_over_two_classes_but_not_over_numbers(tmp_path):
    keys = {"model": nn.Linear(1, 1), "inputs": np.ones((200, 1)), "limit": 10}
    rare = np.arange(200) < 5
    assert load(tmp_path, labels=rare, **keys).labels.sum() == 5
    unlabelled = load(tmp_path, **keys).ids.tolist()
    assert load(tmp_path, labels=rare + 0.5, **keys).ids.tolist() == unlabelled


def test_numbers_that_are_listed_as_classes_are_classes(tmp_path):
    data = load(tmp_path, inputs=np.eye(2), labels=np.array([1.5, 0.5]), classes=["0.5", "1.5"])
    assert data.labels.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("rows", "task", "expected"),
    [
        ([[0, 1], [1, 0]], None, [1, 0]),
        ([[0, 1], [1, 0]], "classification", [1, 0]),
        ([[0, 1], [1, 0]], "multilabel", [[0, 1], [1, 0]]),
        ([[0, 1], [1, 0]], "regression", [[0, 1], [1, 0]]),
        ([[1, 1], [0, 0]], None, [[1, 1], [0, 0]]),
        ([[0.5, 7], [-1, 2]], None, [[0.5, 7], [-1, 2]]),
    ],
)
def test_several_numbers_a_sample(tmp_path, rows, task, expected):
    text = "b,x,a\n" + "".join(f"{b},9,{a}\n" for a, b in rows)
    (tmp_path / "d.py").write_text(
        "import torch\n"
        "def whole(y): return torch.ones(2, 1), torch.tensor(y)\n"
        "def items(y): return torch.utils.data.TensorDataset(*whole(y))\n"
    )
    for keys in (
        {"inputs": text, "labels": ["a", "b"]},
        {"inputs": np.ones((2, 1)), "labels": np.array(rows)},
        {"factory": "d.py:whole", "arguments": {"y": rows}},
        {"factory": "d.py:items", "arguments": {"y": rows}},
    ):
        data = load(tmp_path, nn.Linear(1, 2), task, **keys)
        assert (data.labels.tolist(), data.inputs.shape) == (expected, (2, 1))


@pytest.mark.parametrize(
    ("task", "keys", "message"),
    [
        ("regression", {"labels": "b"}, "line 3 has the label 'high'"),
        (None, {"labels": ["a", "b"]}, r"line 3 has the label \[2.0, nan\]"),
        ("classification", {"labels": "a"}, "0.5 is not a class"),
        ("classification", {"labels": np.ones((2, 2))}, "another `task`"),
        (None, {"labels": []}, "should name a column"),
        (None, {"group": np.ones((2, 2))}, "a value for each sample"),
    ],
)
def test_faults_are_named(tmp_path, task, keys, message):
    with pytest.raises(SalcheckError, match=message):
        load(tmp_path, task=task, inputs=np.eye(2), metadata="a,b\n0.5,1\n2,high\n", **keys)


def test_maps_of_classes_follow_the_pictures_resize_and_crop(tmp_path):
    (tmp_path / "p").mkdir()
    Image.new("RGB", (24, 16)).save(tmp_path / "p/a.png")
    small = np.zeros((1, 8, 12), dtype=np.uint8)
    small[:, :3], small[:, 3:, 5:] = 7, 255
    labels = small.repeat(2, 1).repeat(2, 2)
    keys = {"model": nn.Conv2d(3, 8, 1), "inputs": "p", "labels": labels}
    np.testing.assert_array_equal(load(tmp_path, **keys).labels, labels)
    np.testing.assert_array_equal(load(tmp_path, resize=8, crop=8, **keys).labels, small[..., 2:10])


def test_a_data_set_may_bring_maps_of_classes_or_boxes(tmp_path):
    (tmp_path / "d.py").write_text(
        "import torch\n"
        "def maps(): return [(torch.ones(1, 5, 5), torch.full((1, 5, 5), i)) for i in range(6)]\n"
        "def boxes(): return [(torch.ones(1, 5, 5), {'boxes': torch.ones(i, 4)}) for i in range(6)]"
    )
    data = load(tmp_path, factory="d.py:maps", limit=3)
    np.testing.assert_array_equal(data.labels, np.broadcast_to(data.ids[:, None, None], (3, 5, 5)))
    assert load(tmp_path, task="detection", factory="d.py:boxes", limit=3).labels is None


def test_the_width_of_an_embedding_is_no_number_of_classes(tmp_path):
    data = load(tmp_path, nn.Linear(2, 9), "embedding", inputs=np.eye(2), labels=np.array([*"ba"]))
    assert (data.labels.tolist(), data.class_names) == ([1, 0], ["a", "b"])


def test_the_layout_is_found_through_the_explained_argument(tmp_path):
    class Second(nn.Conv2d):
        def forward(self, age, image):
            return {"out": super().forward(image) + age[:, None, None, None]}

    np.save(tmp_path / "age.npy", np.ones(2))
    keys = {"inputs": np.ones((2, 6, 7, 3)), "extra_inputs": {"age": "age.npy"}}
    assert load(tmp_path, Second(3, 2, 1), explained="image", **keys).inputs.shape == (2, 3, 6, 7)


@pytest.mark.parametrize(
    ("task", "labels"),
    [('"classification"', [1, 0]), ('{ Name = "Multilabel" }', [[0, 1], [1, 0]])],
)
def test_a_suites_task_reaches_its_labels(tmp_path, task, labels):
    (tmp_path / "t.csv").write_text("x,a,b\n5,0,1\n6,1,0\n")
    (tmp_path / "s.toml").write_text(
        f'task = {task}\n[model]\nfactory = "torch.nn:Linear"\n'
        "arguments = { in_features = 1, out_features = 2 }\n"
        '[data]\ninputs = "t.csv"\nlabels = ["a", "b"]\n[training]\nlabels = ["a", "b"]\n'
    )
    file = SuiteFile.find(tmp_path / "s.toml")
    assert file.load(file.keys.data).labels.tolist() == file.training().labels.tolist() == labels


def test_nested_lists_are_inputs_and_tuples_are_pairs():
    matrix = [[1.0, 2.0], [3.0, 4.0]]
    for items in ([matrix], [(matrix, 1)], [{"image": torch.tensor(matrix), "label": 1}]):
        assert RowReader(items)[0].tolist() == matrix
