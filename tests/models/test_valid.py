"""Positions that the model ignores count for nothing."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torch import nn
from torch.nn import functional as F

import salcheck
import zoo
from zoo import Custom, plain_cnn

COLUMNS = ["mean", "chance", "retained", "control"]


def valid_of(model, inputs, **settings):
    seen = []
    salcheck.explain(lambda b: seen.append(b.valid) or b.inputs, model, inputs, 1, **settings)
    return torch.cat(seen)


def mean_pooled(m, x, mask):
    hidden = m.encoder(x, src_key_padding_mask=~mask) * mask[..., None]
    return m.head(hidden.sum(1) / mask.sum(1, keepdim=True))


def max_pooled(m, x, mask):
    return m.head(m.encoder.linear1(x).relu().masked_fill(~mask[..., None], -1e9).amax(1))


def frozen(m, x, mask):
    with torch.no_grad():
        return mean_pooled(m, x, mask)


def sequence_model(body):
    def make():
        encoder = nn.TransformerEncoderLayer(4, 2, 4, 0.0, batch_first=True)
        return Custom(body, encoder=encoder, head=nn.Linear(4, 3))

    return zoo.seeded(make)


@settings(max_examples=15)
@given(
    st.lists(st.integers(2, 20), min_size=1, max_size=4),
    st.sampled_from([mean_pooled, max_pooled, frozen]),
    st.booleans(),
)
def test_the_valid_positions_are_the_unmasked_ones(lengths, body, on_the_left):
    mask = torch.arange(20) < torch.tensor(lengths)[:, None]
    mask, inputs = mask.flip(1) if on_the_left else mask, zoo.images(len(lengths), (20, 4))
    found = valid_of(sequence_model(body), inputs, extra_inputs={"mask": mask}, channel_axis=2)
    assert found.equal(mask)


@pytest.mark.parametrize("self_masked", [False, True])
@pytest.mark.parametrize("channel_axis", [2, None])
def test_no_value_depends_on_the_padding(self_masked, channel_axis):
    lengths = torch.tensor([9, 12, 9, 14, 10, 14])
    integrated = {"name": "integrated_gradients", "steps": 2}

    def summary(size):
        mask = torch.arange(size) < lengths[:, None]
        inputs = F.pad(zoo.images(6, (14, 4)), (0, 0, 0, size - 14)).where(mask[..., None], -9)
        body = (lambda m, x: mean_pooled(m, x, (x != -9).any(2))) if self_masked else mean_pooled
        result = zoo.run(
            sequence_model(body), inputs, 0, extra_inputs=None if self_masked else {"mask": mask},
            explainers=["gradient", "occlusion", *[integrated] * (not self_masked)],
            metrics=["spearman", "topk", *["ssim"] * bool(channel_axis)],
            controls=["gaussian", "sobel", "noise"], measures=["entropy", "deletion"],
            channel_axis=channel_axis, repeats=1,
        )  # fmt: skip
        assert "failed" not in set(result.problems["status"])
        return (
            result.summary[COLUMNS],
            result.agreement["mean"],
            result.measures.query("explainer == 'gradient' and stage == 'trained'")["mean"],
        )

    for short, long in zip(summary(14), summary(40), strict=True):
        np.testing.assert_allclose(short, long, atol=2e-3)


def test_a_packed_sequence_ends_at_its_length():
    def body(m, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths.cpu(), True, enforce_sorted=False)
        return m.head(m.gru(packed)[1][0])

    model, lengths = Custom(body, gru=nn.GRU(4, 6), head=nn.Linear(6, 3)), torch.tensor([3, 9, 6])
    found = valid_of(model, torch.randn(3, 9, 4), extra_inputs={"lengths": lengths}, channel_axis=2)
    assert found.equal(torch.arange(9) < lengths[:, None])


def test_a_cropped_border_gives_the_values_of_the_cropped_pictures():
    net, inputs = plain_cnn(), zoo.images(6, (3, 20, 24))
    settings = {
        "explainers": ["gradient", "gradcam", "occlusion"],
        "metrics": ["spearman", "ssim", "topk", "hog"],
        "controls": ["sobel", "gaussian"],
        "randomizations": [{"name": "full", "weights": "shuffle"}],
        "measures": ["mask_iou", "pointing"],
    }
    masks = zoo.images(6, (20, 24), seed=3) > 0.5
    cropping = Custom(lambda m, x: m.net(x[..., 4:-4, 6:-2]), net=net)
    whole = zoo.run(cropping, inputs, 0, masks=masks, **settings)
    cropped = zoo.run(
        Custom(lambda m, x: m.net(x), net=net), inputs[..., 4:-4, 6:-2], 0,
        masks=masks[..., 4:-4, 6:-2], **settings,
    )  # fmt: skip
    pd.testing.assert_frame_equal(whole.summary[COLUMNS], cropped.summary[COLUMNS], atol=1e-3)
    np.testing.assert_allclose(whole.measures["mean"], cropped.measures["mean"], atol=1e-3)
    assert not whole.pictures.query("kind != 'input'")["image"].map(lambda p: p[:4].any()).any()


def test_a_zero_gradient_alone_proves_nothing():
    sparse = nn.Sequential(nn.Conv2d(1, 2, 1), nn.ReLU(), nn.AdaptiveMaxPool2d(1), nn.Flatten())
    assert valid_of(nn.Sequential(sparse, nn.Linear(2, 3)), zoo.images()).all()
    pruned = zoo.mlp()
    pruned[0].weight.data[:, :6] = 0
    assert valid_of(pruned, zoo.images(6, (12,))).all()
    narrow = Custom(lambda m, x: m.net(x[:, 2:]), net=zoo.mlp(10))
    assert valid_of(narrow, zoo.images(6, (12,))).equal((torch.arange(12) >= 2).expand(6, 12))


def test_given_positions_of_any_shape_reach_the_metrics():
    valid = zoo.images(6, (12, 12), seed=5) > 0.4
    settings = {"randomizations": ["full"], "views": ["signed"], "repeats": 1}
    result = zoo.run(targets=0, valid=valid, metrics=["spearman", "ssim"], **settings)
    ((_, random),) = salcheck.randomize("full", zoo.cnn(), zoo.images())
    a, b = (zoo.gradient_of(model, zoo.images(), [0] * 6)[:, 0] for model in (zoo.cnn(), random))
    expected = [stats.spearmanr(x[v], y[v]).statistic for x, y, v in zip(a, b, valid, strict=True)]
    np.testing.assert_allclose(result.pairs["value"], expected, atol=1e-4)
    assert "no rectangle" in result.problems["reason"].item()


@pytest.mark.parametrize(
    ("valid", "message"),
    [
        (torch.ones(6, 5, 5), r"valid: each has shape \(5, 5\)"),
        (torch.ones(5, 12, 12), "valid: its length is 5"),
        (torch.arange(6).ne(4).view(6, 1, 1).expand(6, 12, 12), "valid: sample 4 has no position"),
    ],
)
def test_wrong_positions_are_refused(valid, message):
    with pytest.raises(salcheck.SalcheckError, match=message):
        zoo.run(valid=valid)
