"""The ready suite `shapes`."""

import tomllib

import numpy as np
import torch

import salcheck_suites
from salcheck.importing import import_object
from salcheck_suites import shapes_unet


def test_the_unet_segments_every_class_of_held_out_pictures():
    data = shapes_unet.labelled()
    test = (data["metadata"]["split"] == "test").to_numpy()
    found = shapes_unet.trained_unet()(torch.tensor(data["inputs"][test])).argmax(1).numpy()
    pairs = ((found == kind, data["labels"][test] == kind) for kind in range(4))
    ious = [(ours & true).sum() / (ours | true).sum() for ours, true in pairs]
    assert np.mean(ious) > 0.9 and min(ious) > 0.8


def test_the_input_reaches_the_output_past_a_dead_bottom():
    model = shapes_unet.UNet().eval()
    torch.nn.init.zeros_(model.bottom[0].weight)
    assert not torch.equal(*model(torch.tensor(shapes_unet.dataset()["inputs"][:2])))


def test_the_suite_file_names_seeded_pictures_without_labels():
    path = salcheck_suites.shapes()
    suite = tomllib.loads(path.read_text())
    assert import_object(suite["model"]["factory"], path.parent) is shapes_unet.trained_unet
    data = import_object(suite["data"]["factory"], path.parent)()
    assert "labels" not in data
    assert (data["metadata"]["split"] == "test").sum() >= suite["data"]["limit"]
    assert np.array_equal(data["inputs"], shapes_unet.labelled()["inputs"])
