"""Projects on disk: their modules, locks and files, and what a result gives away."""

import json
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from typer.testing import CliRunner

import salcheck
import zoo
from salcheck.cli import app
from salcheck.privacy import public
from salcheck.sources import is_own_file

pytestmark = pytest.mark.filterwarnings("ignore:The model's accuracy")

# A project with the locks, result and decision that version 0.1.0 wrote for it.
RELEASED = Path(__file__).parent / "results" / "first-release"


@pytest.fixture
def project(tmp_path, monkeypatch):
    shutil.copytree(RELEASED, tmp_path / "a")
    monkeypatch.chdir(tmp_path / "a")
    return tmp_path / "a"


def command(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


def edit(file, old, new):
    assert old in Path(file).read_text()
    Path(file).write_text(Path(file).read_text().replace(old, new))


def deviations():
    return salcheck.run_suite("single.toml").run["plan"]["deviations"]


def lock_again(name="single"):
    Path(f"{name}.lock.json").unlink()
    command("lock", f"{name}.toml")


def ablate(*words, out="paired"):
    command("ablate", "paired.toml", "--out", out, *words)
    return json.loads(Path(out, "decision.json").read_text())


def read_the_rate_from_a_file():
    edit("mine.py", "0.5", 'float(open("rate").read())')
    Path("rate").write_text("0.5")


def test_a_released_result_opens_grows_and_still_follows_its_lock(project):
    old = salcheck.load("single")
    command("report", "single")
    new = salcheck.run_suite("single.toml", "single")
    assert new.run["plan"]["followed"] and new.run["hashes"] == old.run["hashes"]
    zoo.assert_same_pairs(old, new, 1e-5)
    assert not list(project.rglob("*.kept-*"))


def test_a_released_lock_covers_what_it_did(project):
    edit("unused.py", "does not", "never")
    assert deviations() == []
    edit("blocks.py", "tanh", "relu")
    assert deviations() == ["changed: the code of net.py:Net"]


def test_a_released_decision_is_shown_again_without_another_look(project):
    old = json.loads(Path("paired/decision.json").read_text())
    command("report", "paired")
    assert ablate() == old | {"reused_runs": 4}
    assert ablate(out="elsewhere")["plan"]["followed"]
    assert not list(project.rglob("*.kept-*"))


def test_overwrite_trains_an_ablation_again_and_counts_the_look(project):
    for look in (2, 3):
        decision = ablate("--overwrite")
        assert (decision["look"], decision["reused_runs"]) == (look, 0)
        assert len(decision["other_looks"]) == look - 1
    assert ablate()["look"] == 3


def test_a_trainer_that_behaves_differently_is_a_deviation_and_trains_again(project):
    read_the_rate_from_a_file()
    lock_again("paired")
    first = ablate(out="new")
    assert first["plan"]["followed"] and ablate(out="new")["reused_runs"] == 4
    Path("rate").write_text("0.001")
    again, fresh = ablate(out="new"), ablate(out="fresh")
    assert again["arms"] == fresh["arms"] != first["arms"] and again["second_look"]
    assert "changed: what a short training of the baseline gives" in fresh["plan"]["deviations"]


def test_an_ablation_is_not_reused_for_an_explainer_that_behaves_differently(project):
    edit("mine.py", "* batch.inputs", '+ batch.inputs * float(open("share").read())')
    edit("paired.toml", '"accuracy"', '"mean", explainer = "scaled"')
    found = []
    for share, out in ("0", "new"), ("9", "new"), ("9", "fresh"):
        Path("share").write_text(share)
        found.append(ablate(out=out)["arms"])
    assert found[0] != found[1] == found[2]


def test_the_lock_of_a_single_run_watches_its_trainer_too(project):
    read_the_rate_from_a_file()
    edit("single.toml", "[model]", '[training]\nfit = "mine.py:fit"\n[model]')
    lock_again()
    assert deviations() == []
    Path("rate").write_text("0.1")
    assert deviations() == ["changed: what a short training of the model gives"]


@pytest.mark.parametrize("spec", ['"theirs"', '{ name = "smoothgrad", explainer = "theirs" }'])
def test_a_lock_notices_an_installed_plugins_source_and_version(project, monkeypatch, spec):
    site = project.parent / "site-packages"
    files = {
        "theirs-1.dist-info/METADATA": "Name: theirs\nVersion: 1\n",
        "theirs-1.dist-info/entry_points.txt": "[salcheck.explainers]\ntheirs = theirs:e\n",
        "theirs/__init__.py": "from .gain import GAIN\ndef e(batch): return batch.inputs + GAIN",
        "theirs/gain.py": "GAIN = 1",
    }
    for name, text in files.items():
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).write_text(text)
    monkeypatch.syspath_prepend(site)
    edit("single.toml", '"mine.py:scaled"', spec)
    try:
        lock_again()
        assert deviations() == []
        edit(site / "theirs/gain.py", "1", "2")
        (of_source,) = deviations()
        assert of_source.startswith("changed: the code of explainers[")
        edit(site / "theirs-1.dist-info/METADATA", "1", "2")
        (site / "theirs-1.dist-info").rename(site / "theirs-2.dist-info")
        assert 'theirs 1", is' in deviations()[0]
    finally:
        del sys.modules["theirs"], sys.modules["theirs.gain"]


@pytest.mark.parametrize("factory", ["net.py:Net", "net:Net"])
@pytest.mark.usefixtures("blank_report")
def test_each_project_gets_its_own_helper_modules_as_they_are_now(project, factory):
    edit("single.toml", "net.py:Net", factory)
    other = shutil.copytree(project, project.with_name("b"))
    edit(other / "blocks.py", "tanh", "relu")

    def values(folder):
        return salcheck.run_suite(folder / "single.toml").pairs["value"].fillna(9).tolist()

    first, second = values(project), values(other)
    assert first != second and values(project) == first
    edit("blocks.py", "tanh", "relu")
    assert values(project) == second


def test_an_import_inside_a_function_does_not_get_another_projects_module(project, monkeypatch):
    other = shutil.copytree(project, project.with_name("b"))
    edit(other / "unused.py", "Net does not use this module.", "b")
    edit(other / "net.py", "import unused\n", "")
    edit(
        other / "mine.py", "return batch", "import unused; assert unused.TEXT == 'b'; return batch"
    )
    salcheck.run_suite("single.toml")
    monkeypatch.syspath_prepend(other)
    assert salcheck.run_suite(other / "single.toml").ok


@pytest.mark.usefixtures("blank_report")
def test_an_edit_of_a_helper_counts_even_where_the_recheck_cannot_see_it(project):
    salcheck.run_suite("single.toml", "out")
    edit("unused.py", "does not", "never")
    assert salcheck.run_suite("single.toml", "out").run["reused"]["share"] == 0


def test_what_pip_put_into_any_folder_is_a_library(tmp_path):
    (tmp_path / "lib-1.dist-info").mkdir()
    (tmp_path / "lib-1.dist-info/RECORD").write_text("lib/core.py,,\n")
    assert not is_own_file("lib", str(tmp_path / "lib/core.py"))
    assert is_own_file("net", str(tmp_path / "net.py"))


@pytest.mark.parametrize(
    ("words", "name"),
    [
        *((["run", "single.toml"], name) for name in ("summary.csv", "run.json", "pairs.parquet")),
        *((["ablate", "paired.toml"], name) for name in ("report.html", "decision.json")),
    ],
)
def test_not_even_overwrite_replaces_a_file_that_salcheck_did_not_write(project, words, name):
    Path("out").mkdir()
    Path("out", name).write_text("mine")
    with pytest.raises(salcheck.SalcheckError, match=f"{name} was not written by salcheck"):
        command(*words, "--out", "out", "--overwrite")
    assert [path.read_text() for path in Path("out").iterdir()] == ["mine"]


@pytest.mark.filterwarnings("ignore:.*is kept as")
@pytest.mark.parametrize(
    ("words", "name"),
    [
        (["run", "single.toml", "--out", "single"], "single/summary.csv"),
        (["run", "single.toml", "--out", "single", "--overwrite"], "single/report.html"),
        (["report", "single"], "single/figures/matrix.tex"),
        (["report", "paired"], "paired/report.html"),
    ],
)
def test_a_file_that_was_edited_is_kept(project, words, name):
    Path(name).write_text("mine")
    command(*words)
    assert Path(name).with_stem(f"{Path(name).stem}.kept-1").read_text() == "mine"


def test_report_does_not_replace_a_figure_of_the_users(project):
    shutil.rmtree("single/figures")
    Path("single/figures").mkdir()
    Path("single/figures/matrix.tex").write_text("mine")
    with pytest.raises(salcheck.SalcheckError, match="not written by salcheck"):
        command("report", "single")
    assert Path("single/figures/matrix.tex").read_text() == "mine"


@pytest.mark.usefixtures("blank_report")
def test_two_suite_files_of_one_name_keep_their_own_default_folders(project, monkeypatch):
    edit(shutil.copytree(project, project.with_name("b")) / "single.toml", "cosine", "pearson")
    monkeypatch.chdir(project.parent)
    for name in "aba":
        command("run", f"{name}/single.toml")
    found = {f.name: salcheck.load(f).summary["metric"][0] for f in Path().glob("salcheck-*/s*")}
    assert found == {"single": "cosine", "single-2": "pearson"}


def test_no_picture_outlives_pictures_0(project):
    salcheck.run_suite("single.toml", "single", seed=1)
    salcheck.run_suite("single.toml", "single")
    result = salcheck.run_suite("single.toml", "single", pictures=0)
    assert result.run["reused"]["share"] == 1
    for file in Path("single").rglob("*.parquet"):
        assert pd.read_parquet(file).filter(["picture", "image"]).isna().all(axis=None)
    assert len(salcheck.run_suite("single.toml", "single").pictures)


def test_secrets_and_absolute_paths_stay_out_of_results_and_decisions(project):
    edit("net.py", "blind=False", "blind=False, token=None, cache=None")
    with Path("mine.py").open("a") as file:
        file.write("def bad(batch, *, api_key): open(f'{__file__}.{api_key}')\n")
    bad = ", ".join(f'{{ name = "mine.py:bad", api_key = "hush{n}" }}' for n in (1, 2))
    for name in ("single.toml", "paired.toml"):
        edit(name, '"mine.py:scaled"', bad)
        edit(name, '"x.npy"', f'"{project}/x.npy"')
        edit(name, "[model]", '[model]\narguments.token = "hush3"')
    edit("paired.toml", "blind = true", 'token = "hush4"')
    edit("paired.toml", "blind = false", f'token = "{project}/hush5"')
    assert "FileNotFoundError" in salcheck.run_suite("single.toml", "out").problems["reason"][0]
    ablate(out="decided")
    lock_again()
    assert b"hush" not in Path("single.lock.json").read_bytes()
    for file in (*Path("out").rglob("*.*"), *Path("decided").rglob("*.*")):
        assert b"hush" not in file.read_bytes() and bytes(project) not in file.read_bytes(), file


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("no file '/home/Ann Lee/x.npy' or /tmp/a/y", "no file '.../x.npy' or .../y"),
        (r"C:\Users\ann\net.py:Net", ".../net.py:Net"),
        (r"open('C:\\Users\\ann\\x')", "open('.../x')"),
        ("file:///home/ann/x", ".../x"),
        *((text, text) for text in ("timm/resnet18", "../a/b", "x / 255", "https://a.org/b/c")),
    ],
)
def test_only_absolute_paths_are_shortened(text, shown):
    assert public(text) == shown


def test_secrets_are_known_by_their_name_or_their_form():
    plain = {"class_token": True, "pool": "token", "max_tokens": 5, "output_key": "logits"}
    assert public(plain) == plain
    assert "alice" not in str(public(dict.fromkeys(["hf_key", "openai_key", "db_pass"], "alice")))
    secret = {"HF_TOKEN": "hush", "headers": {"Authorization": "hush"}, "apiKey": ["hush"]}
    secret |= {"a": "https://ann:hush@a.org/?sig=hush", "b": "hf_" + "hush" * 8}
    secret |= {"c": "host=a;Password=hush", "d": "Client(token='hush')"}
    assert "hush" not in str(public(secret)) and public(public(secret)) == public(secret)


class Leaving(torch.nn.Linear):
    def forward(self, rows):
        sys.exit()


def leave(*arguments):
    sys.exit(0)


@pytest.mark.parametrize(
    "settings",
    [
        *({kind: [leave]} for kind in ("explainers", "metrics", "measures", "randomizations")),
        {"randomizations": [lambda layers: [salcheck.Stage("s", layers, leave)]]},
        {"randomizations": [lambda layers: [salcheck.Stage("s", retarget=leave)]]},
        {
            "randomizations": ["labels"],
            "training": salcheck.Training(zoo.images(6), [0, 1, 2] * 2, fit=leave),
        },
    ],
)
def test_an_exit_in_a_plugin_or_fit_is_a_failure(tmp_path, settings):
    result = zoo.run(out=tmp_path, **settings)
    assert not result.ok and "sys.exit(0)" in result.problems["reason"][0]


def test_an_exit_in_the_model_or_an_ablations_fit_is_an_error(project):
    with pytest.raises(salcheck.SalcheckError, match=r"sys\.exit\(\)"):
        zoo.run(Leaving(6, 2), zoo.images(4, (6,)))
    edit("mine.py", "optimizer.step()", "raise SystemExit")
    with pytest.raises(salcheck.SalcheckError, match="training failed: SystemExit"):
        ablate(out="new")


def nested(depth):
    return (
        {"name": "smoothgrad", "samples": 1, "explainer": nested(depth - 1)}
        if depth
        else "gradient"
    )


def test_nesting_and_repeats_have_limits():
    assert zoo.run(explainers=[nested(3)], repeats=1).ok
    for settings, limit in (
        ({"explainers": [nested(4)]}, "more than 3 deep"),
        ({"repeats": 10**5}, "limit is 1,000"),
        ({"randomizations": [{"name": "full", "repeats": 1001}]}, "limit is 1,000"),
    ):
        with pytest.raises(salcheck.SalcheckError, match=limit):
            zoo.run(**settings)
