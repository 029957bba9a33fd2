import argparse
import os

import pytest
import torch
from safetensors.torch import save_model
from torch import nn

from salcheck.errors import SalcheckError
from salcheck.inputs.checkpoints import fit_state_dict, read_weights


def network(classes=2):
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, classes))


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def assert_same(state, expected):
    torch.testing.assert_close(dict(state), dict(expected), rtol=0, atol=0)


def other():
    return network().state_dict()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda s: s,
        lambda s: {"model": s, "epoch": 3, "optimizer": {"state": {0: {"step": torch.ones(1)}}}},
        lambda s: {"run": {"model_state_dict": prefixed("module._orig_mod.", s)}},
        lambda s: {"state_dict": prefixed("model.", s) | {"criterion.weight": torch.ones(2)}},
        lambda s: {"model_ema": other(), "model": s},
        lambda s: {"state_dict": prefixed("ema.module.", other()) | prefixed("net.", s)},
        lambda s: {"best": s, "last": s},
        lambda s: s | {"n_averaged": torch.tensor(4)},
        lambda s: {key: value for key, value in s.items() if "num_batches" not in key},
    ],
)
def test_nested_and_prefixed_checkpoints_give_the_saved_weights(tmp_path, wrap):
    saved, model = network().state_dict(), network()
    before = {key: value.clone() for key, value in model.state_dict().items()}
    torch.save(wrap(saved), tmp_path / "w.pt")
    assert_same(read_weights(tmp_path / "w.pt", model), saved)
    assert_same(model.state_dict(), before)


@pytest.mark.parametrize("name", ["module", "backbone"])
def test_the_prefix_may_be_on_the_models_side(name):
    saved = network().state_dict()
    state = fit_state_dict(saved, nn.ModuleDict({name: network()}))
    assert_same(state, prefixed(f"{name}.", saved))


def test_two_fitting_sets_are_named_and_can_be_chosen(tmp_path):
    student = network().state_dict()
    torch.save({"teacher": other(), "student": student}, tmp_path / "w.pt")
    with pytest.raises(SalcheckError, match="teacher, student"):
        read_weights(tmp_path / "w.pt", network())
    assert_same(read_weights(f"{tmp_path}/w.pt:student", network()), student)


def test_safetensors_may_leave_out_a_tied_weight(tmp_path):
    def tied():
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        model[1].weight = model[0].weight
        return model

    saved = tied()
    save_model(saved, tmp_path / "w.safetensors")
    assert_same(read_weights(tmp_path / "w.safetensors", tied()), saved.state_dict())


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (network(5).state_dict(), r"2\.weight \(\[5, 4\] stored, \[2, 4\] in the model\)"),
        ({"model": prefixed("module.", network()[:2].state_dict())}, r"Missing.*: 2\.weight"),
        (other() | {"3.weight": torch.ones(1)}, r"Not in the model: 3\.weight"),
        (prefixed("body.", other()) | {"head.bias": torch.ones(1)}, r"Not in the model: head"),
        ({"fc.w": torch.ones(1)}, r"Missing.*0\.weight.*Not in the model: fc\.w"),
        (other() | {"2.bias": torch.full((2,), torch.nan)}, r"NaN in 2\.bias"),
        ([1, 2], "state_dict"),
    ],
)
def test_weights_that_do_not_fit_are_named(state, message):
    with pytest.raises(SalcheckError, match=message):
        fit_state_dict(state, network())


def test_code_is_never_unpickled(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    for content in (network(), {"model": other(), "args": argparse.Namespace()}, MakesFolder()):
        torch.save(content, tmp_path / "w.pt")
        with pytest.raises(SalcheckError, match=r"never unpickles.*state_dict\(\)"):
            read_weights(tmp_path / "w.pt", network())
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("name", ["w.pt", "w.safetensors"])
def test_a_damaged_file_is_named(tmp_path, name):
    (tmp_path / name).write_bytes(b"PK\x03\x04 cut short")
    with pytest.raises(SalcheckError, match=f"{name}.*damaged"):
        read_weights(tmp_path / name, network())
