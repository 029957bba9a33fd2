"""Files that are either whole or absent."""

import hashlib
import json
from pathlib import Path
from typing import Any


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def write_atomically(path: Path, content: bytes) -> None:
    """A reader finds the old file or the whole new one, whatever stops the writer."""
    draft = path.with_name(f".{path.name}.salcheck-draft")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read_record(path: Path) -> dict[str, Any]:
    """A JSON object. It is empty if the file is missing, damaged or something else."""
    try:
        record = json.loads(path.read_bytes())
    except OSError, ValueError:
        return {}
    return record if isinstance(record, dict) else {}
