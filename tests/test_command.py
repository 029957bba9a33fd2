"""Suite files and the command."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import salcheck
import zoo
from salcheck.cli import main

SUITE = """
explainers = ["gradcam", { name = "integrated_gradients", steps = 4 }]
repeats = 3

[model]
factory = "net.py:CNN"
weights = "best.pt"

[data]
inputs = "images.npy"
labels = "labels.npy"
metadata = "metadata.csv"
split = "test"
group = "scene"
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = tmp_path / "project"
    folder.mkdir()
    inputs = zoo.images(24)
    (folder / "net.py").write_text(Path(zoo.__file__).read_text())
    torch.save(zoo.cnn().state_dict(), folder / "best.pt")
    np.save(folder / "images.npy", inputs)
    np.save(folder / "labels.npy", np.r_[np.arange(12) % 3, zoo.cnn()(inputs[12:]).argmax(1)])
    rows = [f"{'train' if i < 12 else 'test'},s{i // 2}" for i in range(24)]
    (folder / "metadata.csv").write_text("\n".join(["split,scene", *rows]))
    (folder / "suite.toml").write_text(SUITE)
    monkeypatch.chdir(tmp_path)
    return folder


@pytest.fixture
def command(monkeypatch, capsys):
    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["salcheck", *map(str, arguments)])
        with pytest.raises(SystemExit) as end:
            main()
        return end.value.code, *capsys.readouterr()

    return command


def edit(project, old, new):
    (project / "suite.toml").write_text(SUITE.replace(old, new))
    return project / "suite.toml"


def expected_result():
    explainers = ["gradcam", {"name": "integrated_gradients", "steps": 4}]
    settings = {"explainers": explainers, "groups": np.arange(12) // 2, "repeats": 3}
    return salcheck.run(zoo.cnn(), zoo.images(24)[12:], progress=False, **settings)


def test_a_suite_file_gives_what_run_gives(project):
    result, expected = salcheck.run_suite(project / "suite.toml"), expected_result()
    assert result.summary.equals(expected.summary)
    assert set(result.pairs["sample"]) == set(range(12, 24))
    assert not Path("salcheck-results").exists()


def test_the_command_prints_a_matrix_within_100_columns_and_saves_it(project, command):
    status, out, _ = command(
        "run", edit(project, '"gradcam"', f'{{name="gradcam", label="[red]{"x" * 90}"}}')
    )
    assert status == 0
    assert max(map(len, out.splitlines())) <= 100
    assert all(
        text in out
        for text in ("[red]", "integrated_gradients", "ssim", "cannot prove", "report.html")
    )
    assert len(salcheck.load("salcheck-results/suite").summary) == 3 * 3 * 3


def test_local_workers_give_the_same_values_without_the_users_files_on_their_path(project, command):
    assert command("run", project / "suite.toml", "--workers", 2, "--out", "out")[0] == 0
    np.testing.assert_allclose(
        salcheck.load("out").pairs["value"], expected_result().pairs["value"], atol=1e-5
    )


def test_the_training_table_retrains_on_the_training_split_with_the_users_fit(project):
    (project / "train.py").write_text(
        "import numpy\ndef fit(model, inputs, labels, seed):\n    numpy.save('seen.npy', inputs)\n"
    )
    suite = edit(
        project, "repeats = 3", 'randomizations = ["labels"]\n[training]\nfit = "train.py:fit"'
    )
    assert salcheck.run_suite(suite).ok
    np.testing.assert_array_equal(np.load("seen.npy"), zoo.images(24)[:12])


def test_the_training_table_takes_ready_checkpoints(project):
    suite = edit(
        project, "repeats = 3", 'randomizations = ["labels"]\n[training]\ncheckpoints = ["best.pt"]'
    )
    summary = salcheck.run_suite(suite).summary
    assert summary["retained"].tolist() == pytest.approx([1] * len(summary))
    assert set(summary["reason"]) == {"the stage did not move the model's own score"}


def test_a_failing_plugin_exits_with_1_and_the_rest_is_saved(project, command):
    (project / "mine.py").write_text("def bad(batch):\n    raise RuntimeError('boom')\n")
    status, out, _ = command("run", edit(project, '"gradcam"', '"mine.py:bad"'), "--out", "out")
    assert (status, "boom" in out) == (1, True)
    assert set(salcheck.load("out").summary["explainer"]) == {"integrated_gradients"}


def test_an_unmet_requirement_exits_with_1_and_names_the_cell(project, command):
    demand = (
        'require = [{ explainer = "gradcam", stage = "fc", metric = "topk", max_retained = -5 }]'
    )
    status, out, _ = command("run", edit(project, "repeats = 3", demand))
    assert status == 1
    assert "gradcam, magnitude, cascading at fc, topk" in out


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("repeats", "repeat", "suite.toml: unknown key 'repeat'. Did you mean 'repeats'?"),
        ("split =", "spilt =", "suite.toml: data: unknown key 'spilt'. Did you mean 'split'?"),
        (
            '"gradcam"',
            '{name="gradcam", layer="conv3"}',
            "suite.toml: explainers[0].layer: the model has no module 'conv3'",
        ),
        (
            "steps = 4",
            "steps = 'many'",
            "suite.toml: explainers[1].steps: should be a valid integer",
        ),
        ("best.pt", "worst.pt", "worst.pt"),
        ("repeats = 3", "repeats = ", "line 3"),
    ],
)
def test_bad_input_exits_with_2_and_one_message(project, command, old, new, message):
    status, out, error = command("run", edit(project, old, new))
    assert (status, out, len(error.splitlines())) == (2, "", 1)
    assert message in error


def test_an_unknown_suite_gets_a_suggestion(command):
    assert "Did you mean 'glyphlab'" in command("run", "glyphlap")[2]


def test_a_dry_run_shows_stages_layer_accuracy_and_time_and_saves_nothing(project, command):
    status, out, _ = command("run", project / "suite.toml", "--dry-run")
    assert status == 0
    assert all(
        text in out for text in ("fc, conv2, conv1", "gradcam layer", "100.0%", "estimated time")
    )
    assert not Path("salcheck-results").exists()


def test_the_file_from_init_runs_once_its_blanks_exist_and_is_never_replaced(project, command):
    suite = project / "new.toml"
    assert command("init", suite)[0] == 0
    suite.write_text(suite.read_text().replace("net.py:Net", "net.py:CNN"))
    assert command("run", suite, "--dry-run")[0] == 0
    assert command("init", suite)[0] == 2
    assert "net.py:CNN" in suite.read_text()


def test_list_shows_packages_and_options(command):
    status, out, _ = command("list", "explainers")
    assert (status, "steps=32" in out, "spearman" in out) == (0, True, False)
    entries = {
        (entry["kind"], entry["name"]): entry for entry in json.loads(command("list", "--json")[1])
    }
    assert entries["metric", "topk"]["package"] == "salcheck"
    assert command("list", "explainr")[0] == 2


def test_importing_and_asking_for_help_load_nothing_heavy():
    code = (
        "import sys, salcheck, salcheck.cli; salcheck.cli.app(['--help'], standalone_mode=False);"
        "sys.exit(bool({'torch', 'pandas', 'numpy'} & set(sys.modules)))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, "run" in done.stdout) == (0, True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["~no-such-user/suite.toml"], "home folder"),
        (["x" * 300], "there is no suite file"),
        (["project/suite.toml", "--out", "~no-such-user/out"], "home folder"),
        (["project/suite.toml", "--out", "project/net.py"], "cannot be made a folder"),
        (["project/suite.toml", "--out", "x" * 300], "cannot be made a folder"),
    ],
)
def test_a_path_that_cannot_exist_is_bad_input(project, command, arguments, cause):
    status, _, error = command("run", *arguments)
    assert status == 2 and cause in error


def test_a_data_path_under_an_unknown_home_is_bad_input(project, command):
    edit(project, "images.npy", "~no-such-user/images.npy")
    status, _, error = command("run", "project/suite.toml")
    assert status == 2 and "home folder" in error


@pytest.mark.parametrize(
    ("stored", "settings", "inside"),
    [
        ((4, 5, 9), "", np.s_[:, 1, 2:6]),
        ((4, 9, 5), "", np.s_[:, 2:6, 1]),  # The model makes this layout channels-last.
        ((4, 5, 9), "channel_axis = 1", np.s_[:, 2:6]),
        ((4, 5, 9), "channel_axis = 2", np.s_[:, 1:3]),
    ],
)
def test_a_signals_masks_are_shaped_like_its_maps(tmp_path, stored, settings, inside):
    inputs = np.zeros(stored, np.float32)
    axis = int(settings[-1]) if settings else None
    masks = np.zeros([size for a, size in enumerate(stored) if a != axis], bool)
    masks[inside] = True
    inputs += masks if axis is None else np.expand_dims(masks, axis)
    np.savez(tmp_path / "data.npz", inputs=inputs, masks=masks)
    (tmp_path / "net.py").write_text(
        "from torch import nn\n"
        "def net(): return nn.Sequential(nn.Conv1d(5, 2, 9), nn.Flatten())\n"
        "def itself(batch): return batch.inputs\n"
    )
    (tmp_path / "suite.toml").write_text(
        f'explainers = ["net.py:itself"]\nmeasures = ["mask_iou"]\n{settings}\n'
        'metrics = ["cosine"]\n[model]\nfactory = "net.py:net"\n'
        '[data]\ninputs = "data.npz:inputs"\nmasks = "data.npz:masks"\n'
    )
    measures = salcheck.run_suite(tmp_path / "suite.toml", progress=False).measures
    own = measures[(measures["kind"] == "explainer") & (measures["stage"] == "trained")]
    assert own["mean"].tolist() == [1, 1]
