import pytest

from salcheck.errors import SalcheckError
from salcheck.inputs.paths import find
from salcheck.inputs.toml import MAX_BYTES, read_toml


def test_byte_order_mark_and_crlf_change_nothing(tmp_path):
    (tmp_path / "s.toml").write_bytes(
        b'\xef\xbb\xbfrepeats = 3\r\n[data]\r\nsplit = "t\xc3\xa9"\r\n'
    )
    assert read_toml(tmp_path / "s.toml") == {"repeats": 3, "data": {"split": "té"}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'a = 1\ninputs = "C:\\Users\\me"\n', r"(?s)s\.toml.*line 2.*backslash"),
        (b"progress = True\n", "lower case"),
        (b"split = test\n", "quotes"),
        ("a = 1".encode("utf-16"), "not UTF-8"),
        (b"#" * (MAX_BYTES + 1), "limit"),
    ],
    ids=["backslash", "boolean", "bare text", "utf-16", "too large"],
)
def test_faults_are_named(tmp_path, content, message):
    (tmp_path / "s.toml").write_bytes(content)
    with pytest.raises(SalcheckError, match=message):
        read_toml(tmp_path / "s.toml")


def test_windows_paths_work_unless_a_backslash_was_read_as_an_escape(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "test.npy").touch()
    assert find("data\\test.npy", tmp_path) == tmp_path / "data" / "test.npy"
    with pytest.raises(SalcheckError, match="backslash"):
        find("data\test.npy", tmp_path)
    with pytest.raises(SalcheckError, match=r"Did you mean 'test\.npy'"):
        find("data/tset.npy", tmp_path)


NESTINGS = {
    "lists": lambda levels: "a = " + "[" * (levels - 1) + "]" * (levels - 1),
    "inline tables": lambda levels: "a = " + "{a=" * (levels - 1) + "1" + "}" * (levels - 1),
    "dotted key": lambda levels: "a." * (levels - 1) + "a = 1",
    "quoted key in a table": lambda levels: "a = {" + "'a'." * (levels - 2) + "a = 1}",
    "header": lambda levels: "[" + "a." * (levels - 2) + "a]",
}


@pytest.mark.parametrize("nested", NESTINGS.values(), ids=NESTINGS)
def test_nesting_stops_at_32_levels(tmp_path, nested):
    (tmp_path / "s.toml").write_text(nested(32))
    assert list(read_toml(tmp_path / "s.toml")) == ["a"]
    for levels in (33, 200_000):
        (tmp_path / "s.toml").write_text(nested(levels))
        with pytest.raises(SalcheckError, match="deeper than the limit, 32 levels"):
            read_toml(tmp_path / "s.toml")
