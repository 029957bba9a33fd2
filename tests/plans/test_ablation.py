import json

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

import salcheck
from plans import bench
from salcheck.cli import app
from salcheck.errors import BudgetSpent
from salcheck.inputs.plan_tables import Rule
from salcheck.inputs.suite_file import SuiteFile
from salcheck.plans import ablation
from salcheck.plans.checked import check_plan
from salcheck.plans.lock import lock_plan
from salcheck.plans.paired import compare

ARMS = "baseline = { model.arguments.blind = true }\ntreatment = { model.arguments.blind = false }"
RULE = 'outcome = "accuracy", above = 0.01'


@pytest.fixture
def ablate(tmp_path):
    bench.EVENTS.clear()
    bench.FITS.clear()

    def run(*edits, **keys):
        file = SuiteFile.find(bench.write(tmp_path, bench.ABLATION, *edits), **keys)
        return ablation.ablate(file, tmp_path / "out")

    return run


def fit(name):
    return "epochs = 4", f'fit = "plans.bench:{name}"'


def treatment(setting):
    return ARMS, f"treatment = {{ model.arguments.{setting} }}"


def test_a_planted_effect_is_accepted_and_the_frozen_model_is_scored(ablate, tmp_path):
    ablate()
    saved = json.loads((tmp_path / "out/decision.json").read_text())
    assert saved["accepted"] is True
    assert len(saved["differences"]) == 3 and min(saved["differences"]) > 0.1
    assert [arm["parameters"] for arm in saved["arms"].values()] == [6 * 8 + 8 + 8 * 2 + 2] * 2
    model, (inputs, labels, _) = bench.Net(), bench.arrays()
    model.load_state_dict(load_file(tmp_path / "out" / saved["weights"]))
    right = model(torch.tensor(inputs)).argmax(1).numpy() == labels
    assert saved["arms"]["treatment"]["values"][0] == pytest.approx(right[80:120].mean())
    assert saved["test"]["test"]["accuracy"] == pytest.approx(right[120:140].mean())
    noisy = saved["test"]["test_noisy"]
    assert noisy["ci_low"] < noisy["accuracy"] == pytest.approx(right[140:].mean())
    assert (noisy["samples"], noisy["groups"]) == (20, 10)


@pytest.mark.parametrize("seed", [0, 10, 20])
def test_identical_arms_are_never_accepted_even_by_the_laxest_rule(ablate, seed):
    lax = "above = 0.01, agreeing = 3", "above = 0, agreeing = 1"
    decision = ablate(("blind = false", "blind = true"), lax, seed=seed)
    assert decision["differences"] == [0, 0, 0]
    assert (decision["accepted"], decision["chosen"]) == (False, "baseline")


@pytest.mark.parametrize(
    ("treated", "met"),
    [
        ([0.52, 0.52, 0.52, 0.505, 0.4], True),
        ([0.51, 0.51, 0.51, 0.51, 0.51], False),
        ([0.9, 0.9, 0.9, 0.5, 0.5], False),
        ([0.9, 0.9, 0.9, 0.9, None], False),
    ],
)
def test_the_example_rule_at_its_edges(treated, met):
    assert (
        compare(Rule(outcome="accuracy", above=0.01, agreeing=4), treated, [0.5] * 5)["met"] is met
    )
    mirrored = [value and 1 - value for value in treated]
    rule = Rule(outcome="accuracy", below=-0.01, agreeing=4)
    assert compare(rule, mirrored, [0.5] * 5)["met"] is met


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "blind = false",
            "blind = false, training.epochs = 9",
            "more than one factor.*blind.*epochs",
        ),
        (RULE, RULE + ', split = "Test"', "plan.rule.split: the rule would read the test split"),
        (
            'split = "validation"',
            'split = "test_noisy"',
            "data.split: the rule would read the test",
        ),
        ("epochs = 4", 'epochs = 4\nsplit = "test"', "training would read the test split"),
        ('split = "validation"', 'split = "train"', "each need a split of their own"),
        ("budget = { minutes = 5 }", "", "budget is missing"),
        ("minutes = 5", "runs = 9", "budget.minutes: this key is required"),
        ("minutes = 5", "minutes = 5, runs = 5", "2 arms with 3 seeds take 6"),
        ("[data]", "[data]\narguments.leak = true", "'0' is in both 'train' and 'validation'"),
        ('corrupted = "test_noisy"', "", "in both 'test' and 'test_noisy'.*declare the pair"),
        ('"test_noisy"', '"test_nosy"', "ablation.corrupted: .*Did you mean 'test_noisy'"),
        ("above = 0.01", "below = 0.01", "no difference at all would pass"),
        ("agreeing = 3", "agreeing = 4", "from 1 to 3"),
        ('unit = "patient"', 'unit = "sample"', "intervals are taken over patient"),
        ("epochs = 4", "", "training.epochs: set it"),
        ("blind = false", "blind = true, model.arguments.wide = 1", "ablation.treatment.*wide"),
        (RULE, 'outcome = "retained", explainer = "gradent", above = 0', "Did you mean 'gradient'"),
        (RULE, 'outcome = "mean", explainer = "input", stage = "x", above = 0', "no stage 'x'"),
        (ARMS, ARMS + "\nmatched = { model.arguments = { blind = true, width = 9 } }", "83 param"),
    ],
)
def test_a_flawed_plan_is_refused_before_any_work(ablate, tmp_path, old, new, message):
    with pytest.raises(salcheck.SalcheckError, match=message):
        ablate((old, new))
    assert not (tmp_path / "out").exists()
    assert not {"test", "test_noisy"} & set(bench.EVENTS)


@pytest.mark.parametrize(
    "rule", [RULE, 'outcome = "mean", explainer = "gradient", measure = "entropy", above = 0']
)
def test_nothing_reads_the_test_split_before_the_decision(ablate, tmp_path, monkeypatch, rule):
    def decide(*arguments, real=ablation.decide):
        decision = real(*arguments)
        bench.EVENTS.append("decided")
        return decision

    monkeypatch.setattr(ablation, "decide", decide)
    lock_plan(SuiteFile.find(bench.write(tmp_path, bench.ABLATION, (RULE, rule))))
    assert ablate((RULE, rule))["plan"]["followed"]
    at = bench.EVENTS.index("decided")
    assert set(bench.EVENTS[:at]) == {"train", "validation"}
    assert set(bench.EVENTS[at + 1 :]) == {"test", "test_noisy"}


def test_a_cell_of_the_matrix_is_what_a_run_of_that_model_gives(ablate, tmp_path):
    decision = ablate((RULE, 'outcome = "retained", explainer = "gradient", below = 0'))
    weights = f'[model]\nweights = "out/{decision["weights"]}"'
    plain = bench.write(tmp_path, bench.PLAN.partition("[plan]")[0], ("[model]", weights))
    expected = salcheck.run_suite(plain).matrix().loc["gradient", "magnitude"].item()
    assert decision["arms"][decision["chosen"]]["values"][0] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("setting", "shared"), [("deep = true", [2, 3, 4, 5]), ("norm = true", [0, 1, 4, 5])]
)
def test_arms_share_seeds_order_and_the_start_of_common_layers(ablate, setting, shared):
    decision = ablate(fit("noting_fit"), treatment(setting))
    baselines, treatments = bench.FITS[::2], bench.FITS[1::2]
    assert [seed for seed, _, _ in baselines] == [0, 1, 2]
    for plain, treated in zip(baselines, treatments, strict=True):
        assert plain[:2] == treated[:2]
        assert all(a.equal(treated[2][at]) for a, at in zip(plain[2], shared, strict=True))
    assert not baselines[0][2][0].equal(baselines[1][2][0])
    assert "capacity-matched" in decision["remarks"][0]


def test_an_initialization_can_be_the_factor(ablate):
    ablate(fit("noting_fit"), treatment("gain = 2.0"))
    assert bench.FITS[1][2][2].equal(2 * bench.FITS[0][2][2])


def test_the_treatment_must_also_beat_the_matched_arm(ablate):
    blind = "[model]", "[model]\narguments.blind = true"
    arms = "treatment.model.arguments.blind = false\nmatched.training.learning_rate = 1e-9"
    decision = ablate(blind, (ARMS, arms))
    values = {name: torch.tensor(arm["values"]) for name, arm in decision["arms"].items()}
    expected = (values["treatment"] - values["matched"]).tolist()
    assert decision["against"]["matched"]["differences"] == pytest.approx(expected, abs=1e-6)
    medians = sorted(each["median"] for each in decision["against"].values())
    between = "above = 0.01", f"above = {sum(medians) / 2}"
    assert decision["accepted"] and medians[0] < medians[1]
    assert not ablate(blind, (ARMS, arms), between)["accepted"]


def test_running_again_shows_the_record_and_a_changed_plan_is_a_second_look(ablate, tmp_path):
    first = ablate()
    bench.EVENTS.clear()
    again = ablate(("[plan]", "# A remark\n[plan]"), batch_size=7)
    assert again == first | {"repeated": True, "reused_runs": 6} and not first["second_look"]
    assert "test" not in bench.EVENTS
    second = ablate(("above = 0.01", "above = 0.9"), overwrite=True)
    assert (second["second_look"], second["look"], second["accepted"]) == (True, 2, False)
    assert second["other_looks"][0]["test"] == first["test"]
    assert "second look" in (tmp_path / "out/report.html").read_text()


@pytest.mark.filterwarnings("ignore:The model's accuracy")
def test_no_overwriting_forgets_a_look_at_the_test_split(ablate, tmp_path):
    out = tmp_path / "out"
    salcheck.run_suite(bench.write(tmp_path, bench.SINGLE), out)
    with pytest.raises(salcheck.SalcheckError, match="the work of `salcheck run`"):
        ablate()
    ablate(overwrite=True)
    with pytest.raises(salcheck.SalcheckError, match=r"holds an ablation.*another folder"):
        salcheck.run_suite(bench.write(tmp_path, bench.SINGLE), out, overwrite=True)
    (out / "salcheck-work/identity.json").unlink()
    assert ablate(("above = 0.01", "above = 0.9"), overwrite=True)["second_look"]


def test_an_ablation_is_not_taken_for_a_run(ablate, tmp_path):
    ablate()
    out = str(tmp_path / "out")
    for words in (["compare", out, out], ["report", out, "--figures", "pdf"]):
        with pytest.raises(salcheck.SalcheckError, match="holds an ablation"):
            CliRunner().invoke(app, words, catch_exceptions=False)


def test_a_run_that_gives_nan_is_repeated_once_with_its_seed(ablate):
    decision = ablate(fit("nan_at_first"))
    assert bench.FITS == [0, 0, 0, 1, 1, 2, 2]
    assert decision["retries"] == [{"arm": "baseline", "seed": 0, "recovered": True}]


def test_nan_twice_gives_no_decision_and_no_look(ablate):
    decision = ablate((ARMS, 'treatment.training.fit = "plans.bench:nan_always"'))
    assert (decision["accepted"], decision["chosen"], decision["test"]) == (False, None, {})
    assert decision["differences"] == [None] * 3 and "test" not in bench.EVENTS


def test_a_spent_budget_stays_spent_and_a_raised_one_goes_on(ablate, tmp_path):
    for _ in range(2):
        with pytest.raises(BudgetSpent, match="No decision"):
            ablate(fit("nan_at_first"), ("minutes = 5", "minutes = 5, runs = 6"))
        assert len(bench.FITS) == 6
    assert not (tmp_path / "out/decision.json").exists() and "test" not in bench.EVENTS
    assert ablate(fit("nan_at_first"))["used"]["runs"] == len(bench.FITS) == 7


def test_the_time_budget_stops_the_training(ablate):
    with pytest.raises(BudgetSpent, match="time budget"):
        ablate(fit("noting_fit"), ("minutes = 5", "minutes = 1e-9"))
    assert not bench.FITS


def test_the_commands_show_the_differences_and_keep_text_as_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    suite, out = str(bench.write(tmp_path, bench.ABLATION)), tmp_path / "salcheck-results/suite"
    assert CliRunner().invoke(app, ["lock", suite]).exit_code == 0
    shown, page = CliRunner().invoke(app, ["ablate", suite]), (out / "report.html").read_text()
    assert shown.exit_code == 0 and "Does it <b>help</b> [/bold]?" in shown.output
    assert "&lt;b&gt;help" in page and "<b>help" not in page
    for difference in json.loads((out / "decision.json").read_text())["differences"]:
        assert f"{difference:+.4f}" in shown.output and f"{difference:+.4f}" in page


def test_the_ready_suite_is_locked_outside_its_package(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = SuiteFile.find("batchnorm")
    assert check_plan(file).factor == "model.arguments.batch_norm"
    assert lock_plan(file)[0].resolve() == tmp_path / "salcheck-results/batchnorm.lock.json"
    with pytest.raises(salcheck.SalcheckError, match=r"Run: salcheck ablate batchnorm$"):
        salcheck.run_suite("batchnorm")
