import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.spatial import distance
from skimage.feature import hog
from skimage.metrics import structural_similarity

import salcheck
from salcheck_plugins.metrics.sorting import _centred_ranks

METRICS = ["spearman", "ssim", "topk", "pearson", "hog", "cosine", "sign_agreement"]


@st.composite
def map_pairs(draw):
    """Related maps in 1 to 3 dimensions: heavy-tailed, sparse or coarse, and so with ties."""
    shape = draw(st.lists(st.integers(7, 14), min_size=1, max_size=3))
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    a = rng.standard_t(2, (3, *shape))
    b = a + rng.normal(size=a.shape)
    spoil = draw(st.sampled_from([np.asarray, np.round, lambda x: np.maximum(x, 0)]))
    a, b = spoil(a), spoil(b)
    for maps in (a, b):
        maps.reshape(3, -1)[:, :2] = 0, 1
    dtype = draw(st.sampled_from([np.float32, np.float64]))
    return a.astype(dtype), b.astype(dtype)


def normalized(values):
    values = values.astype(np.float64)
    low, high = np.percentile(values, [1, 99])
    if low == high:
        low, high = values.min(), values.max()
    return (values.clip(low, high) - low) / (high - low)


def top_weights(values, k):
    values = values.ravel()
    cut = np.sort(values)[-k]
    weights = (values > cut).astype(float)
    weights[values == cut] = (k - weights.sum()) / (values == cut).sum()
    return np.where(values == values.min(), 0, weights)


def overlap(a, b):
    wa, wb = (top_weights(x, max(1, round(x.size / 10))) for x in (a, b))
    return np.minimum(wa, wb).sum() / max(wa.sum(), wb.sum())


REFERENCES = {
    "spearman": lambda a, b: stats.spearmanr(a.ravel(), b.ravel()).statistic,
    "pearson": lambda a, b: stats.pearsonr(a.ravel(), b.ravel()).statistic,
    "cosine": lambda a, b: 1 - distance.cosine(a.ravel(), b.ravel()),
    "ssim": lambda a, b: structural_similarity(normalized(a), normalized(b), data_range=1),
    "topk": overlap,
}


@pytest.mark.parametrize("metric", REFERENCES)
@given(map_pairs())
def test_metric_matches_its_reference_on_maps_with_ties(metric, maps):
    expected = [REFERENCES[metric](a, b) for a, b in zip(*maps, strict=True)]
    np.testing.assert_allclose(salcheck.compare(metric, *maps), expected, atol=2e-5)


def test_spearman_of_the_worked_maps():
    first = torch.tensor([[[3.0, 2], [3, 4]]])
    second = torch.tensor([[[0.75, 1.25], [1.125, 2.125]]])
    assert salcheck.compare("spearman", first, second).item() == pytest.approx(0.316228, abs=1e-6)
    assert salcheck.compare("spearman", first, 2 * first).item() == pytest.approx(1)


def test_spearman_ties_negative_zero_with_zero():
    a, b = torch.tensor([[-0.0, 0.0, -0.0, 1, -1]]), torch.tensor([[1.0, 2, 3, 4, 0]])
    expected = stats.spearmanr(a[0], b[0]).statistic
    assert salcheck.compare("spearman", a, b).item() == pytest.approx(expected)


@pytest.mark.parametrize("flushing", [False, True])
def test_spearman_orders_the_extremes_of_single_precision(flushing):
    info = torch.finfo(torch.float32)
    close = torch.nextafter(torch.tensor(-1.0), torch.tensor(0.0))
    a = torch.tensor([[info.max, 0, close, -1, info.tiny, 0, -info.tiny, info.min, -1, 0]])
    b = torch.arange(10.0)[None]
    torch.set_flush_denormal(flushing)
    try:
        found = salcheck.compare("spearman", a, b).item()
    finally:
        torch.set_flush_denormal(False)
    assert found == pytest.approx(stats.spearmanr(a[0], b[0]).statistic, abs=1e-6)


@given(map_pairs())
def test_the_ranks_that_a_gpu_would_compute_are_scipys(maps):
    values = np.sort(maps[0].reshape(3, -1))
    expected = 2 * stats.rankdata(values, axis=1) - values.shape[1] - 1
    np.testing.assert_array_equal(_centred_ranks(torch.from_numpy(values)), expected)


def test_hog_is_the_correlation_of_scikit_images_features():
    a, b = np.random.default_rng(0).random((2, 1, 28, 28))
    features = [hog(normalized(x[0]), pixels_per_cell=(4, 4)) for x in (a, a + b)]
    expected = np.corrcoef(features)[0, 1]
    assert salcheck.compare("hog", a, a + b).item() == pytest.approx(expected, abs=1e-6)


def test_sign_agreement_leaves_out_positions_where_both_are_zero():
    a, b = [[1.0, -2, 0, 0, 3]], [[5.0, -1, 0, 2, -3]]
    assert salcheck.compare("sign_agreement", a, b).item() == 2 / 4


def test_topk_of_disjoint_sparse_maps_is_zero():
    a, b = torch.zeros(2, 1, 100)
    a[0, 3], b[0, 60] = 1, 1
    assert salcheck.compare("topk", a, b).item() == 0
    assert salcheck.compare({"name": "topk", "k": 30}, a, a).item() == 1


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_scale_does_not_matter(metric, scale):
    a, b = torch.randn(2, 3, 14, 14, generator=torch.Generator().manual_seed(0))
    expected = salcheck.compare(metric, a, a + b)
    torch.testing.assert_close(
        salcheck.compare(metric, a * scale, a + b), expected, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("metric", METRICS)
def test_constant_and_broken_maps_have_no_similarity_and_harm_no_other(metric):
    maps = torch.rand(4, 14, 14, generator=torch.Generator().manual_seed(0))
    spoiled = maps.clone()
    spoiled[0], spoiled[1, 0, 0], spoiled[2, 0, 0] = 7, torch.nan, torch.inf
    values = salcheck.compare(metric, spoiled, maps)
    assert values[:3].isnan().all()
    assert values[3].item() == pytest.approx(1, abs=1e-5)


def test_maps_too_small_for_ssim_are_refused_with_the_cause():
    with pytest.raises(salcheck.SalcheckError, match=r"7 or more each way, not \(3, 40\)"):
        salcheck.compare("ssim", torch.rand(2, 3, 40), torch.rand(2, 3, 40))
