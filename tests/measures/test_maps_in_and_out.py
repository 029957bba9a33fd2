"""Maps made elsewhere, kept maps, and runs with no randomization."""

import gc
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import salcheck
import zoo
from salcheck import SalcheckError

IMAGES = zoo.images()
TARGETS = zoo.cnn()(IMAGES).argmax(1)
GRADIENT = zoo.gradient_of(zoo.cnn(), IMAGES, TARGETS)
CALLS = Counter()
RESULTS = Path(__file__).parents[1] / "results"


def counted(batch):
    CALLS["rows"] += len(batch)
    return batch.gradient()


def values(result, explainer, measure, view="signed", stage="trained"):
    table = result.sample_measures
    chosen = table.query(
        "explainer == @explainer and measure == @measure and view == @view and stage == @stage"
    )
    return chosen["value"].to_numpy()


def test_a_run_with_no_randomization_measures_and_gives_no_verdict(tmp_path):
    result = zoo.run(randomizations=[], measures=["gini"], out=tmp_path)
    assert result.summary.empty and result.pairs.empty and result.ok
    expected = salcheck.evaluate("gini", GRADIENT, zoo.cnn(), IMAGES)
    np.testing.assert_allclose(values(result, "gradient", "gini"), expected, atol=1e-5)
    loaded = salcheck.load(tmp_path)
    for name in ("sample_measures", "differences", "measures"):
        pd.testing.assert_frame_equal(getattr(loaded, name), getattr(result, name))


def test_a_run_with_nothing_to_do_is_refused():
    with pytest.raises(SalcheckError, match=r"randomizations: the list is empty.*or a measure"):
        zoo.run(randomizations=[])


@pytest.mark.parametrize("form", ["tensor", "maps", "list", "npy", "npz", "pt"])
def test_imported_maps_score_as_the_explainer_that_made_them(form, tmp_path):
    np.save(tmp_path / "a.npy", GRADIENT.numpy())
    np.savez(tmp_path / "a.npz", maps=GRADIENT.double().numpy(), other=np.zeros(2))
    torch.save(GRADIENT, tmp_path / "a.pt")
    given = {"tensor": GRADIENT, "maps": GRADIENT[:, 0].numpy(), "list": list(GRADIENT)}
    maps = {"theirs": given.get(form, tmp_path / f"a.{form}")}
    result = zoo.run(maps=maps, measures=["faithfulness"], repeats=1, batch_size=4, layers=["fc"])
    for view in ("magnitude", "signed"):
        own, theirs = (values(result, e, "faithfulness", view) for e in ("gradient", "theirs"))
        np.testing.assert_allclose(theirs, own, atol=1e-6)
    assert set(result.summary["explainer"]) == {"gradient"}
    alike = result.agreement.query("explainer == 'theirs' and other == 'gradient'")
    np.testing.assert_allclose(alike["mean"], [1, 1], atol=1e-4)


@pytest.mark.parametrize(
    ("maps", "message"),
    [
        ({"theirs": GRADIENT[:5]}, "maps.theirs: there are 5 maps, but 6 samples"),
        ({"theirs": GRADIENT[..., :7, :7]}, r"shape \(1, 7, 7\); expected \(12, 12\) or"),
        ({"theirs": GRADIENT.movedim(1, -1)}, "put the channels where"),
        ({"theirs": "nowhere.npy"}, "maps.theirs: there is no file"),
        ({"theirs": np.array(["a"] * 6)}, "expected maps of numbers"),
        ({"gradient": GRADIENT}, "has this name too"),
        (GRADIENT, "expected names with their maps"),
    ],
)
def test_wrong_imported_maps_are_refused_with_the_cause(maps, message):
    with pytest.raises(SalcheckError, match=message):
        zoo.run(maps=maps)


def test_imported_maps_cannot_be_made_again_and_nan_is_undefined():
    maps = GRADIENT.abs().index_fill(0, torch.tensor([2]), torch.nan)
    result = zoo.run(maps={"theirs": maps}, measures=["instability", "gini"], randomizations=[])
    rows = result.measures.query("stage == 'trained' and explainer == 'theirs'")
    assert rows[["view", "measure", "undefined"]].to_numpy().tolist() == [["magnitude", "gini", 1]]
    assert "made elsewhere" in result.problems.set_index("plugin").loc["instability", "reason"]
    assert np.isfinite(values(result, "gradient", "instability")).all()


def test_a_suite_file_takes_the_maps_of_its_chosen_samples(tmp_path):
    np.save(tmp_path / "x.npy", IMAGES.numpy())
    np.save(tmp_path / "m.npy", GRADIENT.numpy())
    torch.save(zoo.cnn().state_dict(), tmp_path / "w.pt")
    (tmp_path / "s.toml").write_text(
        'explainers = []\nmeasures = ["gini"]\nprogress = false\n[maps]\ntheirs = "m.npy"\n'
        '[model]\nfactory = "zoo:CNN"\nweights = "w.pt"\n[data]\ninputs = "x.npy"\nlimit = 3\n'
    )
    result = salcheck.run_suite(tmp_path / "s.toml")
    rows = result.sample_measures.query("explainer == 'theirs' and view == 'signed'")
    expected = salcheck.evaluate("gini", GRADIENT, zoo.cnn(), IMAGES)[rows["sample"].tolist()]
    np.testing.assert_allclose(rows["value"], expected, atol=1e-6)
    np.save(tmp_path / "m.npy", GRADIENT[:3].numpy())
    with pytest.raises(SalcheckError, match=r"holds 3 maps. Give one for each of the 6"):
        salcheck.run_suite(tmp_path / "s.toml")


def test_kept_maps_are_those_of_the_trained_and_the_randomized_models(tmp_path):
    zoo.run(keep_maps="all", repeats=2, batch_size=4, out=tmp_path)
    result = salcheck.load(tmp_path)
    torch.testing.assert_close(result.maps("gradient", "signed"), GRADIENT[:, 0])
    torch.testing.assert_close(result.maps("gradient", rows=[5, 0]), GRADIENT[[5, 0], 0].abs())
    name, model = salcheck.randomize("cascading", zoo.cnn(), IMAGES, repeat=1)[1]
    expected = zoo.gradient_of(model, IMAGES, TARGETS)[:, 0].abs()
    torch.testing.assert_close(result.maps("gradient", stage=name, repeat=1), expected)
    with pytest.raises(SalcheckError, match=r"the stage 'conv3'. Did you mean"):
        result.maps("gradient", stage="conv3")


def test_without_a_folder_maps_are_kept_as_long_as_the_result():
    result = zoo.run(keep_maps="trained", repeats=1)
    torch.testing.assert_close(result.maps("gradient"), GRADIENT[:, 0].abs())
    with pytest.raises(SalcheckError, match='keep_maps="all"'):
        result.maps("gradient", randomization="cascading")
    folder = result.maps_folder
    del result
    gc.collect()
    assert not folder.exists()
    with pytest.raises(SalcheckError, match="kept no maps"):
        zoo.run(repeats=1).maps("gradient")


@pytest.mark.parametrize("threads", [0, 1])
@pytest.mark.usefixtures("blank_report")
def test_with_all_maps_kept_a_new_metric_or_measure_explains_nothing_more(threads, tmp_path):
    def rows_explained(**settings):
        CALLS.clear()
        with ThreadPoolExecutor(1) as executor:
            settings |= {"executor": executor} if threads else {}
            result = zoo.run(explainers=[counted], keep_maps="all", repeats=2, **settings)
        return CALLS["rows"], result

    more = {"metrics": ["spearman", "pearson"], "measures": ["gini"], "batch_size": 3}
    first = rows_explained(out=tmp_path, batch_size=3)[0]
    unchanged = rows_explained(out=tmp_path, batch_size=3)[0]
    extended, result = rows_explained(out=tmp_path, **more)
    assert extended == unchanged <= first
    afresh = rows_explained(**more)[1]
    pd.testing.assert_frame_equal(result.pairs, afresh.pairs, atol=1e-5)
    pd.testing.assert_frame_equal(result.sample_measures, afresh.sample_measures, atol=1e-5)


@pytest.mark.usefixtures("blank_report")
def test_noise_stays_unchanged_when_repeats_are_added_at_another_batch_size(tmp_path):
    def noise(batch):
        return torch.randn_like(batch.inputs)

    settings = {"explainers": [noise], "keep_maps": "all", "out": tmp_path}
    zoo.run(repeats=1, batch_size=6, **settings)
    zoo.run(repeats=2, batch_size=3, **settings)
    result = zoo.run(repeats=2, batch_size=3, metrics=["pearson"], **settings)
    np.testing.assert_allclose(result.pairs["value"], 1, atol=1e-5)


def test_maps_are_kept_later_damage_is_made_good_and_overwrite_removes_them(tmp_path):
    zoo.run(repeats=1, out=tmp_path)
    result = zoo.run(repeats=1, out=tmp_path, keep_maps="trained")
    path = result.maps_folder / result.map_files.query("explainer == 'gradient'")["file"].iloc[0]
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(SalcheckError, match="missing or damaged"):
        result.maps("gradient")
    with pytest.warns(UserWarning, match="damaged"):
        result = zoo.run(repeats=1, out=tmp_path, keep_maps="trained")
    torch.testing.assert_close(result.maps("gradient"), GRADIENT[:, 0].abs())
    (own := result.maps_folder / "notes.txt").write_text("mine")
    zoo.run(repeats=1, out=tmp_path, overwrite=True)
    assert list(result.maps_folder.iterdir()) == [own]


def test_kept_maps_of_an_explainer_that_has_changed_are_made_again(tmp_path, monkeypatch):
    def scaled(batch):
        import os

        return batch.gradient() * float(os.environ["SCALE"])

    for scale in (1, 2):
        monkeypatch.setenv("SCALE", str(scale))
        result = zoo.run(explainers=[scaled], repeats=1, out=tmp_path, keep_maps="trained")
    torch.testing.assert_close(result.maps("scaled", "signed"), 2 * GRADIENT[:, 0])


def test_pictures_takes_a_list_of_samples():
    assert set(zoo.run(pictures=[5, 1], repeats=1).pictures["sample"]) == {1, 5}
    with pytest.raises(SalcheckError, match="pictures: the run has no sample 6"):
        zoo.run(pictures=[6])


@pytest.mark.parametrize("dtype", ["bool", "uint16", "float16"])
def test_imported_maps_may_have_any_type_of_number(dtype):
    maps = (GRADIENT > 0).numpy().astype(dtype)
    result = zoo.run(maps={"theirs": maps}, measures=["entropy"], randomizations=[])
    expected = (GRADIENT > 0).sum((1, 2, 3)).log()
    np.testing.assert_allclose(values(result, "theirs", "entropy", "magnitude"), expected, 1e-6)


def test_a_result_of_format_1_opens_with_the_new_tables_empty():
    old, new = salcheck.load(RESULTS / "format-1"), zoo.run(measures=["gini"], repeats=1)
    assert len(old.summary) and len(old.pairs) and len(old.pictures)
    for name in ("sample_measures", "differences", "map_files"):
        assert getattr(old, name).empty
        assert list(getattr(old, name)) == list(getattr(new, name))
    with pytest.raises(SalcheckError, match="kept no maps"):
        old.maps("gradient")


def test_a_folder_of_format_1_takes_measures_and_kept_maps(tmp_path):
    out = shutil.copytree(RESULTS / "first-release", tmp_path / "a") / "single"
    old = salcheck.load(out)
    salcheck.run_suite(out.with_suffix(".toml"), out, measures=["gini"], keep_maps="trained")
    new = salcheck.load(out)
    zoo.assert_same_pairs(old, new, 1e-5)
    assert (old.run["format"], new.run["format"]) == (1, 2) and len(new.differences)
    assert len(new.maps("gradient")) == old.run["data"]["samples"]
