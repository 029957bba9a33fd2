import re
from functools import cache
from pathlib import Path

import pytest

from salcheck_suites import glyphs

DOCS = Path(__file__).parents[2] / "docs"
BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [
        "tutorial.md",
        "plugins.md",
        "tasks.md",
        "method.md",
        "models.md",
        "measures.md",
        "ranking.md",
        "explainers.md",
    ],
)
def test_python_blocks_run_in_order(page, tmp_path, monkeypatch):
    """They share their names, as in a notebook. A block with a title is also saved as that file."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(glyphs, "trained_cnn", cache(glyphs.trained_cnn))  # Train it only once.
    text, names, ran = (DOCS / page).read_text(encoding="utf-8"), {"__name__": "page"}, 0
    for block in BLOCK.finditer(text):
        language, title, code = block.groups()
        if title:
            Path(title).parent.mkdir(parents=True, exist_ok=True)
            Path(title).write_text(code, encoding="utf-8")
        if language == "python":
            lines_above = "\n" * text.count("\n", 0, block.start(3))
            exec(compile(lines_above + code, DOCS / page, "exec"), names)
            ran += 1
        # A run survives a plugin that fails, but an example must not have one.
        assert "result" not in names or names["result"].ok, names["result"].problems
    assert ran == text.count("```python") > 0
