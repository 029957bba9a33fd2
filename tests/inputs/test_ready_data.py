from pathlib import Path

import numpy as np
import torch

from salcheck.inputs.data import DataTable, groups_by_split, load_data
from salcheck_suites import glyphs

GLYPHS = "salcheck_suites.glyphs:dataset"


def test_glyphs_have_glyphlabs_shape():
    data = glyphs.dataset()
    assert data["inputs"].shape == (420, 1, 24, 24)
    assert 0 <= data["inputs"].min() < data["inputs"].max() <= 1
    images, masks = data["inputs"][:, 0], data["masks"]
    assert images[masks].mean() > images[~masks].mean() + 0.3
    scenes = groups_by_split(DataTable(factory=GLYPHS, group="scene_id"), Path())
    assert [len(each) for each in scenes.values()] == [120, 30, 30, 30]
    assert len(set.union(*scenes.values())) == 180
    np.testing.assert_array_equal(masks[300:360], masks[360:])
    assert scenes["test"] == scenes["test_corrupted"]


def test_the_glyph_cnn_learns_and_leaves_the_global_generator_alone():
    state = torch.get_rng_state()
    model = glyphs.trained_cnn()
    assert torch.equal(torch.get_rng_state(), state)
    assert sum(parameter.numel() for parameter in model.parameters()) == 2979

    def accuracy(split):
        data = load_data(DataTable(factory=GLYPHS, split=split), Path())
        return (model(data.inputs).argmax(1).numpy() == data.labels).mean()

    assert 0.8 < accuracy("test") < 1
    assert accuracy("test_corrupted") < accuracy("test") - 0.05


def test_photos_go_through_the_picture_pipeline():
    table = DataTable(factory="salcheck_suites.photos:dataset", resize=32, crop=32)
    data = load_data(table, Path())
    assert data.inputs.shape == (6, 3, 32, 32)
    assert "chelsea.png" in data.names
