import numpy as np
import pytest
import pytorch_grad_cam as theirs
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torchcam import methods

import salcheck
import zoo
from salcheck.model.runner import Runner
from zoo import Custom, assert_same_maps, enlarged

GRADIENT_CAMS = ["gradcam", "gradcam_pp", "hirescam", "layercam", "xgradcam"]
ALL = [*GRADIENT_CAMS, "eigencam", "scorecam"]
TARGETS = torch.tensor([0, 1, 2])


def explain(name, model, inputs, targets=TARGETS, **options):
    return salcheck.explain({"name": name, **options}, model, inputs, targets)


def several(names, model, inputs, targets=TARGETS, **options):
    """The maps of several explainers, for which the model is examined once."""
    found = []

    @salcheck.explainer(rows_cycle=True)
    def each(batch):
        from salcheck_plugins.explainers import cams, scorecam

        found.extend((vars(cams) | vars(scorecam))[name](batch, **options) for name in names)
        return found[-1]

    salcheck.explain(each, model, inputs, targets)
    return dict(zip(names, found, strict=True))


def coarse_of_grad_cam(kind, model, layer, inputs, scale=1, arrange=None):
    """pytorch-grad-cam's maps before it scales them. Its epsilons vanish at a large `scale`."""
    with kind(model, [layer], arrange) as method:
        method(inputs, [lambda row, c=c: row[c] for c in TARGETS])
        kept = method.activations_and_grads
        activation = kept.activations[0].double().numpy()
        gradient = kept.gradients[0].double().numpy() if kept.gradients else 0
        maps = method.get_cam_image(None, None, None, activation / scale, gradient * scale, False)
    return torch.from_numpy(maps).float()[:, None]


@pytest.mark.parametrize("family", ["conv1d", "conv2d", "conv3d"])
def test_cams_agree_with_torchcam(family):
    model, inputs = zoo.family(family)
    model[9].weight.data *= 30  # So that Score-CAM's weights are far from even.
    kinds = {"gradcam": methods.GradCAM, "layercam": methods.LayerCAM, "xgradcam": methods.XGradCAM}
    kinds |= {"scorecam": methods.ScoreCAM} if family != "conv1d" else {}  # There it is 'nearest'.
    for name, found in several(kinds, model, inputs).items():
        with kinds[name](model, "6") as method:
            (coarse,) = method(TARGETS.tolist(), model(inputs), normalized=False)
        assert_same_maps(found, enlarged(coarse[:, None], inputs.shape[2:]), 1e-4)


@pytest.mark.parametrize(
    ("family", "layer", "arrange"),
    [
        ("conv2d", "6", None),
        ("conv3d", "2", None),
        ("torchvision vit", "encoder.layers.1.ln_1", lambda t: t[:, 1:].mT.unflatten(2, (4, 4))),
    ],
)
def test_cams_agree_with_pytorch_grad_cam(family, layer, arrange):
    model, inputs = zoo.family(family)
    module = model.get_submodule(layer) if arrange is None else model.encoder.layers[1].ln_1
    kinds = {"gradcam_pp": theirs.GradCAMPlusPlus, "hirescam": theirs.HiResCAM}
    kinds |= {"layercam": theirs.LayerCAM, "xgradcam": theirs.XGradCAM}
    found = several([*kinds, "eigencam"], model, inputs, layer=None if arrange else layer)
    for name, kind in kinds.items():
        scale = 1e9 if name == "gradcam_pp" else 1
        coarse = coarse_of_grad_cam(kind, model, module, inputs, scale, arrange)
        assert_same_maps(found[name], enlarged(coarse.relu(), inputs.shape[2:]))
    coarse = coarse_of_grad_cam(theirs.EigenCAM, model, module, inputs, 1, arrange)
    for own, either in zip(found["eigencam"], coarse, strict=True):
        upright = either * either.pow(3).sum().sign()
        assert_same_maps(own, enlarged(upright[None].relu(), inputs.shape[2:])[0])


@settings(max_examples=5)
@given(st.integers(-24, 12))
def test_maps_follow_the_scale_of_the_score(power):
    model, inputs = zoo.family("conv2d")
    names = ["gradcam", "hirescam", "layercam", "xgradcam", "eigencam"]
    before = several(names, model, inputs)
    model[9].weight.data *= 10.0**power
    for name, found in several(names, model, inputs).items():
        assert_same_maps(found, before[name] * (1 if name == "eigencam" else 10.0**power))


def test_gradcam_pp_of_a_faint_score_weighs_by_half_the_positive_gradient():
    model, inputs = zoo.family("conv2d")
    model[9].weight.data *= 1e-24
    activation = model[:7](inputs)
    gradient = zoo.gradient_of(model[7:], activation.detach(), TARGETS)
    coarse = (gradient.relu().sum((2, 3), keepdim=True) / 2 * activation).sum(1, keepdim=True)
    assert_same_maps(explain("gradcam_pp", model, inputs), enlarged(coarse.detach(), (24, 40)))


def on_activations(activations):
    return nn.Sequential(nn.Identity(), nn.Flatten(), nn.Linear(activations[0].numel(), 3))


@settings(max_examples=8)
@given(st.sampled_from([2, 40]), st.sampled_from([-1e-25, 1e-3, -1, 1e25]), st.integers(0, 99))
def test_eigencam_marks_the_position_that_stands_out(channels, scale, seed):
    activations = 0.1 * zoo.images(3, (channels, 4, 5), seed)
    activations[:, :, 1, 2] += 1
    maps = explain("eigencam", on_activations(activations), activations * scale, layer="0")
    assert maps.flatten(1).argmax(1).tolist() == [7] * 3


def test_dead_channels_and_dead_layers_give_no_nan():
    activations = zoo.images(3, (3, 4, 5))
    activations[:, 0], activations[1] = 0, 0
    for found in several(ALL, on_activations(activations), activations, layer="0").values():
        assert found.isfinite().all()
        assert not found[1].any()


def test_a_layer_without_positions_is_skipped():
    result = zoo.run(explainers=["gradient", *({"name": name, "layer": "fc"} for name in ALL)])
    assert result.problems["reason"].str.contains("no positions").sum() == len(ALL)


def video_model():
    def body(m, x):
        return 20 * m.head(m.frame(x.flatten(0, 1)).view(len(x), -1))

    return Custom(body, frame=zoo.plain_cnn()[:-1], head=nn.Linear(4 * 8, 3))


def test_each_folded_frame_gets_the_map_that_it_would_get_alone():
    model, clips = video_model(), zoo.images(3, (4, 3, 8, 12))
    found = several(ALL[:-1], model, clips)
    last = nn.Sequential(*model.frame, nn.Linear(8, 3))
    last[-1].weight.data = 20 * model.head.weight.data[:, -8:]
    for name, alone in several(ALL[:-1], last, clips[:, -1]).items():
        assert_same_maps(found[name][:, -1], alone)


def test_scorecam_masks_all_frames_of_a_clip_together():
    model, clips = video_model().requires_grad_(False), zoo.images(3, (4, 3, 8, 12))
    for found, clip, target in zip(explain("scorecam", model, clips), clips, TARGETS, strict=True):
        channels = model.frame[:4](clip).movedim(1, 0)[:, :, None]
        masks = [((each - each.min()) / np.ptp(each.numpy())).nan_to_num() for each in channels]
        scores = model(torch.stack([clip * enlarged(mask, (8, 12)) for mask in masks]))[:, target]
        coarse = torch.tensordot(scores.softmax(0), channels, 1)
        assert_same_maps(found, enlarged(coarse, (8, 12)), 1e-5)


def test_scorecam_never_holds_more_rows_than_a_pass(monkeypatch):
    model, inputs = zoo.family("conv2d")
    whole, rows, score = explain("scorecam", model, inputs), [], salcheck.Batch.score
    monkeypatch.setattr(salcheck.Batch, "score", lambda b, x: rows.append(len(x)) or score(b, x))
    assert_same_maps(salcheck.explain("scorecam", model, inputs, TARGETS, batch_size=7), whole)
    assert (max(rows), sum(rows)) == (6, 3 * 6)


def test_six_cams_cost_the_passes_of_one(monkeypatch):
    passes, differentiate = [], Runner.differentiate
    monkeypatch.setattr(Runner, "differentiate", lambda *a: passes.append(1) or differentiate(*a))
    zoo.run(explainers=["gradcam"])
    alone = len(passes)
    zoo.run(explainers=ALL[:-1])
    assert len(passes) == 2 * alone > 0


def test_eigencam_is_unchanged_by_the_class():
    result = zoo.run(explainers=["eigencam", "layercam"], randomizations=["random_class"])
    verdicts = result.summary.set_index("explainer")["verdict"]
    assert verdicts["eigencam"] == "unchanged" != verdicts["layercam"]
