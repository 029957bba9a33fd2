"""TOML files."""

import re
import tomllib
from pathlib import Path
from typing import Any

from salcheck.errors import SalcheckError
from salcheck.inputs.paths import reading

MAX_BYTES = 1_000_000
MAX_DEPTH = 32

# Looked for before parsing, whose time grows with the square of a dotted key's length.
_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_LONG_KEY = re.compile(rf"(?:^|[{{,\[])(?:{_KEY_PART}\.){{{MAX_DEPTH}}}", re.MULTILINE)

# What a line that does not parse looks like, and how to put it right.
_HINTS = {
    r'"[^"]*\\': "Between double quotes a backslash starts an escape: write paths with /.",
    r"[\u2018\u2019\u201c\u201d]": "Replace the curly quotes with straight ones.",
    r"[\u00a0\u200b\u3000]": "The line holds a no-break or invisible space: type it again.",
    r"^```": "Remove the code fence.",
    r"=\s*(True|False|TRUE|FALSE)\b": "Write true and false in lower case.",
    r"=\s*\d+,\d": "Write numbers with a decimal point and no thousands commas.",
    r"=\s*(?!true|false)[A-Za-z]": "Put text in quotes.",
}


def read_toml(path: str | Path) -> dict[str, Any]:
    """The contents of a TOML file. Errors name the file and the line."""
    with reading(path):
        if (size := Path(path).stat().st_size) > MAX_BYTES:
            raise SalcheckError(
                f"{path} has {size:,} bytes, and the limit for a TOML file is {MAX_BYTES:,}. "
                "Is it the right file?"
            )
        text = Path(path).read_text(encoding="utf-8-sig")
    too_deep = SalcheckError(
        f"{path} nests tables or lists deeper than the limit, {MAX_DEPTH} levels. Flatten them."
    )
    if _LONG_KEY.search(text):
        raise too_deep
    try:
        contents = tomllib.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise SalcheckError(f"{path} is not valid TOML: {_explain(error, text)}") from None
    if _is_deeper(contents, MAX_DEPTH):
        raise too_deep
    return contents


def _is_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    inner = value.values() if isinstance(value, dict) else value
    return not levels or any(_is_deeper(each, levels - 1) for each in inner)


def _explain(error: Exception, text: str) -> str:
    place = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]
    hint = next((hint for pattern, hint in _HINTS.items() if re.search(pattern, line)), "")
    return f"{error}: {line.strip():.120}" + (f"\n{hint}" if hint else "")
