"""What Windows and network drives do otherwise, imitated on the system at hand."""

import errno
import io
import multiprocessing
import ntpath
import os
import re
import shutil
import socket
import sys
from pathlib import Path

import pytest

import salcheck
import zoo
from report import examples
from salcheck.cli import main
from salcheck.inputs.suite_file import SuiteFile
from salcheck.plans.splits import file_hash
from salcheck.results.claim import claimed, default_folder
from salcheck.results.folder import save

RELEASED = Path(__file__).parent / "results" / "first-release"


@pytest.fixture
def printed(monkeypatch):
    """What a call prints to a stream that, like a pipe on Windows, refuses other characters."""

    def printed(encoding, call):
        monkeypatch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), encoding))
        call()
        out.flush()
        return out.buffer.getvalue().decode(encoding)

    return printed


@pytest.fixture
def command(monkeypatch, printed, tmp_path):
    def call():
        with pytest.raises(SystemExit) as end:
            main()
        assert end.value.code == 0

    def command(*words):
        monkeypatch.setattr(sys, "argv", ["salcheck", *words])
        return printed("ascii", call)

    monkeypatch.chdir(tmp_path)
    return command


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_a_result_prints_in_any_encoding_with_its_columns_in_line(printed, encoding):
    result = examples.hostile()
    text = printed(encoding, lambda: print(result))
    rows = [line for line in text.splitlines() if re.search(r"\S +magnitude +-?\d", line)]
    assert any(row.startswith(r"\u52fe\u914d") for row in rows)
    assert len({row.index(" magnitude ") for row in rows}) == 1
    assert max(map(len, text.splitlines())) <= 100


@pytest.mark.parametrize(
    ("encoding", "shown"),
    [("utf-8", "R² †é勾"), ("cp1252", r"R² †é\u52fe"), ("ascii", r"R^2 +\xe9\u52fe")],
)
def test_only_the_characters_that_the_output_lacks_are_spelled_out(printed, encoding, shown):
    result = examples.changed(examples.nothing())
    result.run["warnings"] = ["R² †é勾"]
    assert f"- {shown}\n" in printed(encoding, lambda: print(result))


def test_a_result_can_be_written_to_a_windows_file_from_a_utf8_console(tmp_path):
    result = examples.shaped(1, 12, 12)
    (tmp_path / "log.txt").write_text(str(result), encoding="cp1252")
    assert re.search(r"explainer +view.*\n-{40}", (tmp_path / "log.txt").read_text("cp1252"))


def test_commands_print_names_that_the_output_cannot_encode(command):
    assert r"Wrote \u52fe.toml" in command("init", "勾.toml")
    Path("勾").mkdir()
    save(examples.changed(examples.hostile()), Path("勾"))
    assert r"In \u52fe" in command("report", "勾")
    assert r"\u52fe" in command("compare", "勾", "勾")


def fail_to_lock(monkeypatch, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def no_locks(request, monkeypatch):
    fail_to_lock(monkeypatch, request.param)


def run(out, **options):
    return zoo.run(out=out, explainers=["gradient"], repeats=1, layers=["fc"], **options)


@pytest.mark.usefixtures("blank_report", "no_locks")
def test_without_locks_a_run_is_saved_and_a_second_one_cannot_overwrite_it_meanwhile(tmp_path):
    result = run(tmp_path)
    with (
        claimed(tmp_path, result.run["hashes"], False),
        pytest.raises(salcheck.SalcheckError, match="another run"),
    ):
        run(tmp_path, overwrite=True)
    assert salcheck.load(tmp_path).pairs.equals(result.pairs)


@pytest.mark.usefixtures("blank_report")
def test_without_locks_the_advice_after_a_kill_on_another_machine_works(tmp_path, monkeypatch):
    fail_to_lock(monkeypatch, errno.ENOLCK)
    result, folder = run(tmp_path / "live"), tmp_path / "killed"
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(socket, "gethostname", lambda: "another-node")
        with claimed(tmp_path / "live", result.run["hashes"], False):
            shutil.copytree(tmp_path / "live", folder)
    with pytest.raises(salcheck.SalcheckError, match="If no run is going") as refusal:
        run(folder)
    Path(re.search("delete (.*) and run again", str(refusal.value))[1]).unlink()
    again = run(folder)
    assert again.run["reused"] == run(tmp_path / "live").run["reused"] != result.run["reused"]
    assert again.pairs.equals(result.pairs)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.usefixtures("no_locks")
def test_without_locks_a_kill_on_this_machine_leaves_the_folder_usable(tmp_path):
    def killed():
        with claimed(tmp_path, {"weights": "these"}, False) as claim:
            claim.begin()
            os._exit(9)

    (process := multiprocessing.get_context("fork").Process(target=killed)).start()
    process.join()
    assert process.exitcode == 9
    with claimed(tmp_path, {"weights": "these"}, False) as claim:
        assert (claim.work / "identity.json").is_file()


def test_another_failure_to_lock_still_stops_the_run(tmp_path, monkeypatch):
    fail_to_lock(monkeypatch, errno.EIO)
    with pytest.raises(salcheck.SalcheckError, match="Input/output"), claimed(tmp_path, {}, False):
        pass


@pytest.mark.usefixtures("blank_report")
def test_a_file_that_is_open_in_a_spreadsheet_is_named_with_the_way_out(tmp_path, monkeypatch):
    def replace(draft, path, replace=Path.replace):
        if path.name == "summary.csv":
            raise PermissionError(errno.EACCES, "Access is denied", str(draft), None, str(path))
        return replace(draft, path)

    result = run(tmp_path)
    with monkeypatch.context() as spreadsheet:
        spreadsheet.setattr(Path, "replace", replace)
        with pytest.raises(salcheck.SalcheckError, match=r"summary\.csv.*another program"):
            run(tmp_path)
    assert run(tmp_path).pairs.equals(result.pairs)


def test_a_suite_on_another_drive_gets_a_folder_of_its_own(tmp_path, monkeypatch):
    for name in "ab":
        shutil.copytree(RELEASED, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    files = [SuiteFile.find(f"{name}/single.toml") for name in "aba"]
    with monkeypatch.context() as windows:
        windows.setattr(os.path, "relpath", lambda to, at: ntpath.relpath(f"D:{to}", f"C:{at}"))
        folders = [default_folder(file).name for file in files]
    assert folders == ["single", "single-2", "single"]


@pytest.mark.parametrize("name", ["texts.jsonl", "texts.csv"])
def test_the_line_ends_of_a_checkout_do_not_change_a_lock(tmp_path, name):
    def hashed(content):
        (tmp_path / name).write_bytes(content)
        return file_hash(tmp_path / name)

    assert hashed(b'{"text": "a"}\r\n') == hashed(b'{"text": "a"}\n') != hashed(b'{"text": "b"}\n')
