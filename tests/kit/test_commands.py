import json
import runpy
import sys
import tomllib
from pathlib import Path

import pytest

from salcheck.cli import main
from salcheck.contracts import KINDS

CATALOGUE = Path(__file__).parents[2] / "docs" / "catalogue.md"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs `salcheck ...` in an empty folder, and gives its status and what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["salcheck", *words])
        with pytest.raises(SystemExit) as stopped:
            main()
        printed = capsys.readouterr()
        return stopped.value.code, printed.err if stopped.value.code == 2 else printed.out

    return run


@pytest.fixture
def install(monkeypatch):
    """Does what an editable install does, for this test alone. `.ci/example` uses pip itself."""

    def register(folder):
        project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        info = folder / f"{project['name'].replace('-', '_')}-{project['version']}.dist-info"
        info.mkdir(exist_ok=True)
        (info / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
        lines = []
        for group, points in project["entry-points"].items():
            lines += [f"[{group}]", *(f"{name} = {value}" for name, value in points.items())]
        (info / "entry_points.txt").write_text("\n".join(lines))
        monkeypatch.syspath_prepend(folder.absolute())
        return project

    yield register
    for name in [name for name in sys.modules if name.startswith("salcheck_my")]:
        del sys.modules[name]


def listed(command, package):
    status, text = command("list", "--json", "--package", package)
    assert status == 0
    return json.loads(text)


@pytest.mark.parametrize("kind", KINDS)
def test_scaffold_is_listed_and_passes_the_check_and_its_own_test(command, install, kind):
    assert command("new", kind, "my-idea")[0] == 0
    project = install(Path("my-idea"))
    assert project["dependencies"] == []
    (entry,) = listed(command, "salcheck-my-idea")
    assert (entry["kind"], entry["name"], entry["version"]) == (kind, "my-idea", "0.1.0")
    assert entry["description"] and not entry["error"]
    status, text = command("check", kind, "my-idea")
    assert (status, "passes" in text) == (0, True)
    runpy.run_path("my-idea/tests/test_my_idea.py")["test_my_idea_keeps_its_contract"]()


@pytest.mark.parametrize(
    ("kind", "name", "words"),
    [
        ("explainer", "here", "exists"),
        ("explainer", "../outside", "cannot name"),
        ("explainer", "2fast", "cannot name"),
        ("explainer", "class", "has a meaning"),
        ("explainer", "salcheck", "has a meaning"),
        ("explainer", "gradcam", "taken by the explainer of salcheck"),
        ("explainer", "sobel", "taken by the control"),
        ("metric", "plugins", "salcheck_plugins is installed"),
        ("metrik", "mine", "Did you mean 'metric'"),
    ],
)
def test_new_refuses_and_writes_nothing(command, kind, name, words):
    Path("here").mkdir()
    status, text = command("new", kind, name)
    assert (status, words in text) == (2, True)
    assert list(Path().rglob("*")) == [Path("here")]


def test_edited_entry_point_takes_effect_at_once(command, install):
    command("new", "explainer", "my_idea")
    install(Path("my_idea"))
    (entry,) = listed(command, "salcheck-my-idea")
    assert entry["options"] == [{"name": "power", "required": False, "default": 2.0}]
    file = Path("my_idea/pyproject.toml")
    file.write_text(file.read_text().replace("\nmy_idea =", "\nrenamed ="))
    install(Path("my_idea"))
    assert command("check", "explainer", "renamed")[0] == 0
    assert command("check", "explainer", "my_idea")[0] == 2


def test_broken_plugin_is_listed_with_its_cause_and_fails_the_check(command, install):
    command("new", "metric", "my_idea")
    Path("my_idea/salcheck_my_idea/__init__.py").write_text("print('hello')\nimport absent_library")
    install(Path("my_idea"))
    assert "absent_library" in listed(command, "salcheck-my-idea")[0]["error"]
    status, text = command("list", "metrics")
    assert (status, "BROKEN" in text, "spearman" in text) == (0, True, True)
    status, text = command("check", "metric", "my_idea")
    assert (status, "[loading]" in text, "absent_library" in text) == (1, True, True)


def test_check_reads_a_file_and_passes_on_options(command):
    Path("idea.py").write_text("def cut(batch, *, by: int = 0):\n    return batch.inputs[by:]\n")
    assert command("check", "explainer", "idea.py:cut")[0] == 0
    status, text = command("check", "explainer", "idea.py:cut", "by=1")
    assert (status, "[shape]" in text, "To mend" in text) == (1, True, True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("explainer gradcamm", "Did you mean 'gradcam'"),
        ("explainer captum", "method: this option is required"),
        ("explainer captum method=Salency", "Did you mean 'Saliency'"),
        ("explainer gradcam layer", "OPTION=VALUE"),
        ("explainer absent.py:f", "there is no file"),
        ("metric topk k=-1", "greater than 0"),
        ("suite glyphlabb", "Did you mean 'glyphlab'"),
        ("suite glyphlab seed=1", "takes no options"),
    ],
)
def test_bad_request_exits_with_two(command, words, message):
    status, text = command("check", *words.split())
    assert (status, message in text) == (2, True)


def test_catalogue_is_current(command):
    words = "list", "--markdown", "--package", "salcheck"
    assert command(*words) == (0, CATALOGUE.read_text(encoding="utf-8")), (
        f"Regenerate it: salcheck {' '.join(words)} > docs/catalogue.md"
    )
