import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import salcheck
from plans import bench
from salcheck.cli import app
from salcheck.errors import BudgetSpent
from salcheck.inputs.suite_file import SuiteFile
from salcheck.plans.lock import lock_plan

pytestmark = pytest.mark.filterwarnings("ignore:The model's accuracy")


@pytest.fixture
def suite(tmp_path):
    return lambda *edits: bench.write(tmp_path, bench.SINGLE, *edits)


def lock(path, amend=False):
    return lock_plan(SuiteFile.find(path), amend)


def plan_of(path, out=None, **changes):
    return salcheck.run_suite(path, out, **changes).run["plan"]


def test_the_rule_is_applied_and_saved_with_the_result(suite, tmp_path):
    salcheck.run_suite(suite(), tmp_path / "out")
    plan = salcheck.load(tmp_path / "out").run["plan"]
    assert plan["value"] == pytest.approx(1) and plan["accepted"] is False
    assert plan["decision"].startswith("Not accepted") and "not locked" in plan["statement"]
    verdict = '"retained", explainer = "input", below = 0.5'
    assert plan_of(suite((verdict, '"verdict", explainer = "input", equals = "unchanged"')))[
        "accepted"
    ]


def test_spelling_and_the_means_of_running_are_no_deviation(suite, tmp_path):
    lock(suite())
    respelt = suite(
        ("[plan]", "# A remark\n[plan]"),
        ('["spearman"]', '[{ name = "spearman" }]\nseed = 0'),
        ('"It does."', '"""It\n  does.\n"""'),
        ("\n", "\r\n"),
    )
    plan = plan_of(respelt, tmp_path / "elsewhere", device="cpu", batch_size=16)
    assert plan["deviations"] == [] and "followed the plan" in plan["statement"]


def test_each_deviation_is_listed(suite):
    lock(suite())
    plan = plan_of(suite(("below = 0.5", "below = 2"), ('"gradient", ', "")), repeats=4)
    assert plan["deviations"] == [
        "plan.rule.below: was 0.5, is 2.0",
        "repeats: was 3, is 4",
        'explainers: was ["gradient", "input"], is ["input"]',
    ]
    assert plan["accepted"] and "deviated" in plan["statement"]


@pytest.mark.parametrize(("split", "row"), [("validation", 80), ("test", 120)])
def test_changed_data_and_code_are_deviations_but_comments_are_not(suite, tmp_path, split, row):
    inputs, labels, patients = bench.arrays()
    np.save(tmp_path / "x.npy", inputs)
    table = pd.DataFrame({"patient": patients, "label": labels, "split": bench.SPLITS})
    table.to_csv(tmp_path / "meta.csv", index=False)
    code = (
        "from torch import nn\ndef net():\n    return nn.Sequential(nn.Linear(6, 2), nn.Tanh())\n"
    )
    (tmp_path / "net.py").write_text(code)
    path = suite(
        ('factory = "plans.bench:samples"', 'inputs = "x.npy"\nmetadata = "meta.csv"'),
        ('split = "validation"', f'split = "{split}"\nlabels = "label"'),
        ("plans.bench:Net", "net.py:net"),
    )
    lock(path)
    table.to_csv(tmp_path / "meta.csv", index=False, lineterminator="\r\n")
    (tmp_path / "net.py").write_text("# A remark\n" + code)
    assert plan_of(path)["deviations"] == []
    inputs[row, 0] += 1
    np.save(tmp_path / "x.npy", inputs)
    (tmp_path / "net.py").write_text(code.replace("Tanh", "ELU"))
    of_code, of_data = plan_of(path)["deviations"]
    assert of_code == "changed: the code of net.py:net"
    assert ("test files" if split == "test" else "samples that the rule reads") in of_data


def test_locking_a_run_on_the_test_split_reads_none_of_it(suite):
    bench.EVENTS.clear()
    lock(suite(('"validation"', '"test"')))
    assert bench.EVENTS == []


@pytest.mark.parametrize("text", [bench.SINGLE, bench.PLAN.partition("[plan]")[0]])
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_lock_made_after_the_result_does_not_vouch_for_it(suite, tmp_path, text, overwrite):
    salcheck.run_suite(bench.write(tmp_path, text), tmp_path / "out")
    lock(suite())
    for _ in range(2):
        (deviation,) = plan_of(suite(), tmp_path / "out", overwrite=overwrite)["deviations"]
        assert "before the plan was locked" in deviation


def test_a_lock_is_replaced_only_by_an_amendment_that_keeps_it(suite):
    path, first = lock(suite())
    assert lock(suite())[1] == first
    changed = suite(("below = 0.5", "below = 0.6"))
    with pytest.raises(salcheck.SalcheckError, match=r"(?s)was 0.5, is 0.6.*--amend"):
        lock(changed)
    assert lock(changed, amend=True)[1].earlier == [first]
    assert "amendment 1" in plan_of(changed)["statement"]
    path.write_text(path.read_text().replace("0.6", "0.7"))
    with pytest.raises(salcheck.SalcheckError, match="was edited"):
        plan_of(changed)


@pytest.mark.parametrize(("key", "value"), [("stage", "nowhere"), ("metric", "hog")])
def test_a_dry_run_refuses_the_rule_that_a_run_would(suite, key, value):
    assert CliRunner().invoke(app, ["run", str(suite()), "--dry-run"]).exit_code == 0
    wrong = suite(("below = 0.5", f'below = 0.5, {key} = "{value}"'))
    with pytest.raises(salcheck.SalcheckError, match=f"plan.rule.{key}"):
        CliRunner().invoke(app, ["run", str(wrong), "--dry-run"], catch_exceptions=False)


def test_a_locked_plan_cannot_be_dropped_in_silence(suite, tmp_path):
    lock(suite())
    with pytest.raises(salcheck.SalcheckError, match="table is gone"):
        salcheck.run_suite(bench.write(tmp_path, bench.PLAN.partition("[plan]")[0]))


def test_the_budget_counts_the_time_of_earlier_runs(suite, tmp_path):
    out = tmp_path / "out"
    with pytest.raises(BudgetSpent, match="No decision"):
        salcheck.run_suite(suite(("minutes = 5", "minutes = 1e-9")), out)
    account = out / "salcheck-work/budget.json"
    account.write_text(json.dumps(json.loads(account.read_text()) | {"seconds": 301}))
    for _ in range(2):
        with pytest.raises(BudgetSpent):
            salcheck.run_suite(suite(), out)
    assert not (out / "run.json").exists()
    assert plan_of(suite(("minutes = 5", "minutes = 50")), out)["accepted"] is False
    assert json.loads(account.read_text())["seconds"] > 301


@pytest.fixture
def released(tmp_path):
    """Two suites with the locks that version 0.1.0 wrote for them."""
    return shutil.copytree(Path(__file__).with_name("first-release"), tmp_path / "a")


def test_later_options_deviate_from_a_released_lock_only_if_they_are_set(released):
    path = released / "pictures.toml"
    assert plan_of(path)["deviations"] == []
    path.write_text(path.read_text().replace("baseline = 0 ", 'order = "least" '))
    assert plan_of(path)["deviations"] == ['measures[insertion].order: was the default, is "least"']


def test_on_a_table_the_new_default_fill_deviates_from_a_released_lock(released):
    path = released / "table.toml"
    assert plan_of(path)["deviations"] == ['measures[deletion].baseline: was 0.0, is "mean"']
    path.write_text(path.read_text().replace('["deletion"', '[{ name = "deletion", baseline = 0 }'))
    assert plan_of(path)["deviations"] == []


def on_a_measure(measure, rule):
    return (
        ('["entropy"]', f'["{measure}"]'),
        ('"retained", explainer = "input"', f'"mean", measure = "{measure}", {rule}'),
    )


def test_a_rule_on_a_measure_is_refused_where_that_is_not_taken(suite):
    at = 'explainer = "gradient", randomization = "cascading", stage = '
    with pytest.raises(salcheck.SalcheckError, match=r"only at the last stage, 'body.0'"):
        lock(suite(*on_a_measure("faithfulness", at + '"body.2"')))
    assert plan_of(suite(*on_a_measure("faithfulness", at + '"body.0"')))["value"] is not None
    with pytest.raises(salcheck.SalcheckError, match="completeness needs the sign"):
        lock(suite(*on_a_measure("completeness", 'explainer = "gradient"')))


def test_a_rule_reads_imported_maps_and_a_changed_file_is_a_deviation(suite, tmp_path):
    def with_maps(measure, more=""):
        maps = "[model]", '[maps]\ntheirs = "maps.npy"\n[model]'
        return suite(maps, *on_a_measure(measure, 'explainer = "theirs"' + more))

    np.save(tmp_path / "maps.npy", np.tile([1, 1, 1, 0, 0, 0], (40, 1)))
    with pytest.raises(salcheck.SalcheckError, match="made elsewhere"):
        lock(with_maps("instability"))
    with pytest.raises(salcheck.SalcheckError, match="never negative"):
        lock(with_maps("entropy", ', view = "signed"'))
    lock(path := with_maps("entropy"))
    assert (plan := plan_of(path))["followed"] and plan["value"] == pytest.approx(np.log(3))
    np.save(tmp_path / "maps.npy", np.tile([1, 1, 0, 0, 0, 0], (40, 1)))
    assert plan_of(path)["deviations"] == ["changed: the maps theirs"]
