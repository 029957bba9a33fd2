"""Results on disk: loading, resuming and growing."""

import errno
import json
import random
import signal
import time
from argparse import Namespace
from pathlib import Path

import pandas as pd
import pytest
import torch

import salcheck
import zoo
from salcheck.training.trainer import TRIAL_SEED

FIRST_FORMAT = Path(__file__).parent / "results" / "format-1"
CALLS = []


def counted(batch):
    CALLS.append(len(batch))
    return batch.gradient()


def noise(batch):
    return torch.randn_like(batch.inputs)


def rows_explained(**settings):
    CALLS.clear()
    result = zoo.run(**{"explainers": [counted]} | settings)
    return sum(CALLS), result


@pytest.fixture
def saves_at_once(monkeypatch):
    monkeypatch.setattr("salcheck.engine.store.SECONDS_BETWEEN_SAVES", -1)


def test_a_saved_result_loads_whole_and_holds_no_pickle(tmp_path):
    settings = {"explainers": ["gradcam", {"name": "gradient", "label": "NA"}, lambda b: 1 / 0]}
    result = zoo.run(out=tmp_path, controls=["sobel"], measures=["entropy"], **settings)
    loaded = salcheck.load(tmp_path)
    for name in ("summary", "pairs", "problems", "agreement", "measures", "pictures"):
        assert len(getattr(result, name))
        pd.testing.assert_frame_equal(getattr(loaded, name), getattr(result, name))
    assert loaded.run == json.loads(json.dumps(result.run))
    assert loaded.run["stages"][0]["tensors"] == ["fc.weight", "fc.bias"]
    assert loaded.run["suite"]["explainers"][0]["layers"] == ["conv2+relu"]
    assert {"run.json", "summary.csv", "pairs.parquet", "report.html"} < {
        p.name for p in tmp_path.iterdir()
    }
    assert {p.suffix for p in tmp_path.rglob("*.*")} <= {
        ".json",
        ".csv",
        ".parquet",
        ".html",
        ".lock",
    }


def test_a_result_in_which_everything_failed_is_saved_too(tmp_path):
    zoo.run(out=tmp_path, explainers=[lambda batch: 1 / 0])
    loaded = salcheck.load(tmp_path)
    assert loaded.summary.empty
    assert loaded.matrix().empty
    assert "ZeroDivisionError" in repr(loaded)


def test_the_first_format_still_opens():
    result = salcheck.load(FIRST_FORMAT)
    written = pd.read_csv(FIRST_FORMAT / "summary.csv")
    assert list(result.summary["verdict"]) == list(written["verdict"])
    cell = ["explainer", "view", "stage"]
    means = result.pairs.groupby([*cell, "repeat"], sort=False, observed=True)["value"].mean()
    means = means.groupby(cell, sort=False, observed=True).mean()
    assert list(means) == pytest.approx(list(written["mean"]))
    assert result.pictures["image"][0].shape == (1, 12, 12)
    assert "gradient" in repr(result)


def test_a_newer_format_is_refused(tmp_path):
    zoo.run(out=tmp_path)
    record = tmp_path / "run.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format": 3}))
    for use in (lambda: salcheck.load(tmp_path), lambda: zoo.run(out=tmp_path)):
        with pytest.raises(salcheck.SalcheckError, match=r"version 3.*Upgrade"):
            use()


@pytest.mark.parametrize("name", ["run.json", "pairs.parquet", "summary.parquet", "summary.csv"])
def test_a_damaged_file_is_named_and_running_again_restores_it(tmp_path, name):
    _, first = rows_explained(out=tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:300])
    with pytest.raises(salcheck.SalcheckError, match=f"{name} is damaged"):
        salcheck.load(tmp_path)
    with pytest.warns(UserWarning, match=f"{name} is not as salcheck wrote it"):
        assert rows_explained(out=tmp_path)[1].run["reused"]["share"] == 1
    zoo.assert_same_pairs(salcheck.load(tmp_path), first, 0)


@pytest.mark.usefixtures("blank_report")
def test_a_truncated_part_is_detected_and_computed_again(tmp_path, saves_at_once):
    everything, first = rows_explained(out=tmp_path, batch_size=2)
    part = max(tmp_path.rglob("part-*"))
    part.write_bytes(part.read_bytes()[:-20])
    with pytest.warns(UserWarning, match=part.name):
        rows, second = rows_explained(out=tmp_path, batch_size=2)
    assert 0.5 < second.run["reused"]["share"] < 1 and rows < everything
    zoo.assert_same_pairs(first, second, 0)


@pytest.mark.parametrize(
    ("growth", "new_maps"),
    [
        ({"repeats": 4}, 3),
        ({"randomizations": ["cascading", "full", "independent"]}, 2 * 3),
        ({"explainers": [counted, "gradcam"]}, 0),
    ],
)
@pytest.mark.usefixtures("blank_report")
def test_a_suite_grows_by_only_what_is_new(tmp_path, growth, new_maps):
    rows_explained(out=tmp_path)
    rows, grown = rows_explained(out=tmp_path, **growth)
    checking, _ = rows_explained(out=tmp_path, **growth)
    assert rows - checking == 6 * new_maps
    fresh = rows_explained(**growth)[1]
    pd.testing.assert_frame_equal(grown.summary, fresh.summary)
    pd.testing.assert_frame_equal(grown.agreement, fresh.agreement)


def test_a_new_metric_or_measure_is_filled_in(tmp_path):
    zoo.run(out=tmp_path, views=["magnitude"], pictures=0)
    more = {"metrics": ["topk", "spearman"], "measures": ["entropy"], "controls": ["sobel"]}
    grown, fresh = zoo.run(out=tmp_path, **more), zoo.run(**more)
    for name in ("summary", "measures", "pictures"):
        pd.testing.assert_frame_equal(getattr(grown, name), getattr(fresh, name))


def test_an_interrupted_run_resumes_at_another_batch_size_with_noise_still_unchanged(tmp_path):
    def stopping(batch):
        CALLS.append(len(batch))
        if len(CALLS) == 20:
            raise KeyboardInterrupt
        return batch.gradient()

    CALLS.clear()
    settings = {"inputs": zoo.images(10), "explainers": [stopping, noise]}
    with pytest.raises(KeyboardInterrupt):
        zoo.run(out=tmp_path, batch_size=4, **settings)
    with pytest.raises(salcheck.SalcheckError, match="not finished"):
        salcheck.load(tmp_path)
    resumed = zoo.run(out=tmp_path, batch_size=3, **settings)
    assert 0 < resumed.run["reused"]["share"] < 1
    assert set(resumed.summary.query("explainer == 'noise'")["verdict"]) == {"unchanged"}
    zoo.assert_same_pairs(resumed, zoo.run(**settings), 1e-4)


def test_a_full_disk_is_named_and_loses_nothing(tmp_path, monkeypatch, saves_at_once):
    write, writes = Path.write_bytes, iter(range(12))

    def filling(path, content):
        if next(writes, None) is None:
            write(path, content[:10])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, content)

    with monkeypatch.context() as patch, pytest.raises(salcheck.SalcheckError, match="No space"):
        patch.setattr(Path, "write_bytes", filling)
        rows_explained(out=tmp_path, batch_size=2)
    resumed, fresh = (rows_explained(out=o, batch_size=2)[1] for o in (tmp_path, None))
    assert resumed.run["reused"]["share"] > 0
    zoo.assert_same_pairs(resumed, fresh, 0)


SCRIPT = """
import time, salcheck.engine.store, zoo
salcheck.engine.store.SECONDS_BETWEEN_SAVES = 0.02
def slow(batch):
    time.sleep(0.005)
    return batch.gradient()
zoo.run(inputs=zoo.images(24), explainers=[slow], batch_size=2, out=OUT)
"""


def test_a_run_killed_at_random_moments_ends_with_the_same_values(tmp_path, quick_processes):
    def start():
        process = quick_processes.Process(target=exec, args=(SCRIPT, {"OUT": tmp_path}))
        process.start()
        return process

    def status(process):
        process.join()
        return process.exitcode

    moments = random.Random(0)
    for _ in range(3):
        saved, process = len(list(tmp_path.rglob("part-*"))), start()
        while len(list(tmp_path.rglob("part-*"))) == saved and process.is_alive():
            time.sleep(0.02)
        time.sleep(moments.uniform(0, 0.1))
        process.kill()
        assert status(process) == -signal.SIGKILL
    assert status(start()) == 0
    fresh = zoo.run(
        inputs=zoo.images(24), explainers=[{"name": "gradient", "label": "slow"}], batch_size=2
    )
    pd.testing.assert_frame_equal(salcheck.load(tmp_path).summary, fresh.summary, check_exact=True)


@pytest.mark.usefixtures("blank_report")
def test_an_edited_plugin_or_helper_never_gets_stale_values(tmp_path):
    def verdicts(helper, body):
        (tmp_path / "mine.py").write_text(
            f"def helper(batch):\n    return {helper}\ndef mine(batch):\n    return {body}\n"
        )
        result = zoo.run(explainers=[f"{tmp_path}/mine.py:mine"], out=tmp_path / "out")
        return "unchanged" in set(result.summary["verdict"])

    assert not verdicts("batch.inputs", "batch.gradient()")
    assert verdicts("batch.inputs", "helper(batch)")
    assert not verdicts("batch.gradient()", "helper(batch)")


def mixing(share):
    return lambda batch: batch.inputs * share + batch.gradient()


@pytest.mark.parametrize(
    "change",
    [{"seed": 1}, {"targets": 2}, {"explainers": [mixing(0.5)]}, {"layers": ["conv1", "fc"]},
     {"metrics": [{"name": "topk", "k": 40}]},
     {"randomizations": [{"name": "cascading", "weights": "shuffle"}]}],
)  # fmt: skip
@pytest.mark.usefixtures("blank_report")
def test_whatever_determines_a_value_is_in_its_key(tmp_path, change):
    settings = {"explainers": [mixing(0.001)], "metrics": ["topk"], "targets": 1}
    first = zoo.run(out=tmp_path, **settings)
    second = zoo.run(out=tmp_path, **settings | change)
    assert not first.pairs["value"].equals(second.pairs["value"])
    zoo.assert_same_pairs(second, zoo.run(**settings | change), 0)


@pytest.mark.usefixtures("blank_report")
def test_a_model_with_the_same_weights_and_other_code_gets_no_stale_values(tmp_path):
    model = zoo.seeded(zoo.mlp)
    zoo.run(model, zoo.images(6, (12,)), 0, out=tmp_path)
    model[1] = torch.nn.Tanh()
    zoo.assert_same_pairs(
        *(zoo.run(model, zoo.images(6, (12,)), 0, out=o) for o in (tmp_path, None)), 0
    )


@pytest.mark.parametrize(
    ("change", "what"),
    [({"model": zoo.seeded(zoo.CNN, 5)}, "weights"), ({"inputs": zoo.images(7)}, "data")],
)
@pytest.mark.usefixtures("blank_report")
def test_another_models_or_datas_result_is_replaced_only_on_request(tmp_path, change, what):
    first = zoo.run(out=tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(salcheck.SalcheckError, match=f"other {what}.*--overwrite"):
        zoo.run(out=tmp_path, **change)
    with pytest.raises(salcheck.SalcheckError, match="no module"):
        zoo.run(
            out=tmp_path, overwrite=True, explainers=[{"name": "gradcam", "layer": "x"}], **change
        )
    zoo.assert_same_pairs(salcheck.load(tmp_path), first, 0)
    zoo.run(out=tmp_path, overwrite=True, **change)
    zoo.assert_same_pairs(salcheck.load(tmp_path), zoo.run(**change), 0)
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_strangers_folder_is_refused_untouched(tmp_path):
    (tmp_path / "summary.csv").write_text("mine")
    with pytest.raises(salcheck.SalcheckError, match="not a salcheck result"):
        zoo.run(out=tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_second_run_aimed_at_the_same_folder_is_told(tmp_path):
    told = []

    def intruding(batch):
        with pytest.raises(salcheck.SalcheckError) as refusal:
            zoo.run(out=tmp_path, overwrite=True)
        told.append(str(refusal.value))
        return batch.gradient()

    assert zoo.run(out=tmp_path, explainers=[intruding], repeats=1, layers=["fc"]).ok
    assert all("another run" in message for message in told)


@pytest.mark.usefixtures("blank_report")
def test_retrained_models_are_kept_as_safetensors(tmp_path):
    def fit(model, inputs, labels, seed):
        CALLS.extend([seed] * (seed != TRIAL_SEED))
        model.fc.bias.data = labels[:3].float()

    def fits(repeats):
        CALLS.clear()
        training = salcheck.Training(zoo.images(12), [0, 1, 2] * 4, fit=fit)
        zoo.run(
            out=tmp_path, randomizations=[{"name": "labels", "repeats": repeats}], training=training
        )
        return len(CALLS)

    assert (fits(2), fits(2), fits(3)) == (3, 0, 1)
    assert len(list(tmp_path.rglob("*.safetensors"))) == 4


class Scaling(torch.nn.Linear):
    def forward(self, x):
        return super().forward((x * self.gain * self.config.gain).sin())


@pytest.mark.parametrize("change", [{"gain": torch.tensor(9.0)}, {"config": Namespace(gain=9)}])
@pytest.mark.usefixtures("blank_report")
def test_a_models_unregistered_settings_are_in_the_key(tmp_path, change):
    model, inputs = Scaling(12, 3), zoo.images(6, (12,))
    model.gain, model.config = torch.tensor(1.0), Namespace(gain=1)
    zoo.run(model, inputs, 0, out=tmp_path)
    vars(model).update(change)
    zoo.assert_same_pairs(*(zoo.run(model, inputs, 0, out=out) for out in (tmp_path, None)), 0)


def test_a_first_run_reuses_nothing_though_only_some_chunks_have_pictures(tmp_path, blank_report):
    result = zoo.run(out=tmp_path, controls=["sobel"], batch_size=2, pictures=1)
    assert result.run["reused"]["share"] == 0
