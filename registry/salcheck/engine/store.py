"""Finished values, in memory and, given a folder, on disk as the run goes."""

import io
import json
import re
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from salcheck.engine.job import Record
from salcheck.saving import checksum, write_atomically
from salcheck.training.trainer import Behaviour, behaves_alike
from salcheck.training.workshop import Shelf, Trained
from salcheck.values import (
    Column,
    Comparison,
    Values,
)

SECONDS_BETWEEN_SAVES = 2.0
# Finished values are finite or NaN.
NOT_DONE = np.inf


class Store(Shelf):
    def __init__(self, count: int) -> None:
        self.count = count
        self.values: dict[Comparison, dict[Column, Values]] = {}
        self.pictures: dict[tuple[Comparison, str, int], NDArray[np.int8]] = {}
        self.notes: dict[str, Any] = {}
        self.models_reused = 0

    def add(self, record: Record) -> None:
        for comparison, columns in record.values.items():
            for column, values in columns.items():
                part = self._column(comparison, column)[record.start : record.start + len(values)]
                np.copyto(part, values, where=part == NOT_DONE)
        self.pictures |= record.pictures
        self.notes |= record.notes

    def missing(
        self, comparison: Comparison, columns: list[Column], pictured: list[int]
    ) -> NDArray[np.bool_]:
        """The rows for which a comparison still has to run."""
        if comparison not in self.values:
            # Room is made up front: small lasting arrays that were allocated between passes could
            # keep the heap from reusing the large blocks around them.
            room = np.full((len(columns), self.count), NOT_DONE)
            self.values[comparison] = dict(zip(columns, room, strict=True))
            if columns:
                return np.ones(self.count, bool)
        rows = np.zeros(self.count, bool)
        for column in columns:
            rows |= self._column(comparison, column) == NOT_DONE
        rows[[row for row in pictured if (comparison, "magnitude", row) not in self.pictures]] = (
            True
        )
        return rows

    def has(self, comparison: Comparison, column: Column, start: int, stop: int) -> bool:
        return not (self._column(comparison, column)[start:stop] == NOT_DONE).any()

    def flush(self) -> None:
        """Nothing leaves memory."""

    def _column(self, comparison: Comparison, column: Column) -> Values:
        known = self.values.setdefault(comparison, {})
        if column not in known:
            known[column] = np.full(self.count, NOT_DONE)
        return known[column]


class FolderStore(Store):
    """Each file's name ends in the hash of its content, so damage shows and is made good."""

    def __init__(self, count: int, folder: Path, context: str) -> None:
        super().__init__(count)
        self._folder, self._context = folder, context
        self._unsaved: list[Record] = []
        self._saved_at = time.monotonic()
        self._parts = 0

    def recheck(self) -> Any:
        """What `resume` was given last time. None if there is no such record."""
        # A run that is killed at the wrong moment leaves two, and either fits the saved values.
        found = list(_whole(self._folder, f"recheck-{self._context}-*.json"))
        return json.loads(found[0][1]) if found else None

    def resume(self, stale: Callable[[str], bool], recheck: Any) -> None:
        """Take up the saved values, less those of stale keys, which are deleted.

        Only then is `recheck` saved, so that it never vouches for values that came before it.
        """
        notes = dict(self.notes)
        for path, content in _whole(self._folder, f"part-{self._context}-*.parquet"):
            self._parts += 1
            records = _decode(content)
            if any([_remove(record, stale) for record in records]):  # noqa: C419
                _rewrite(path, records)
            for record in records:
                super().add(record)
        self.notes |= notes
        stem = f"recheck-{self._context}"
        latest = _write(self._folder / stem, ".json", json.dumps(recheck).encode())
        for path in set(self._folder.glob(f"{stem}-*.json")) - {latest}:
            path.unlink()

    def add(self, record: Record) -> None:
        super().add(record)
        self._unsaved.append(record)
        if time.monotonic() - self._saved_at > SECONDS_BETWEEN_SAVES:
            self.flush()

    def flush(self) -> None:
        records, self._unsaved = self._unsaved, []
        if any(record.values or record.pictures for record in records):
            self._parts += 1
            stem = self._folder / f"part-{self._context}-{self._parts:06}"
            _write(stem, ".parquet", _encode(records))
        self._saved_at = time.monotonic()

    def saved_model(self, key: str, trainer: Callable[[], Behaviour]) -> Trained | None:
        from safetensors import safe_open
        from safetensors.torch import load

        now = trainer()
        for path, content in _whole(self._folder, f"{self._model_stem(key)}-*.safetensors"):
            with safe_open(path, "pt") as file:
                facts, then = (json.loads(file.metadata()[name]) for name in ("facts", "trainer"))
            if behaves_alike(then, now):
                self.models_reused += 1
                return {name: tensor.clone() for name, tensor in load(content).items()}, facts
            path.unlink()
        return None

    def save_model(self, key: str, trainer: Callable[[], Behaviour], model: Trained) -> None:
        from safetensors.torch import save

        weights, facts = model
        metadata = {"facts": json.dumps(facts), "trainer": json.dumps(trainer())}
        _write(self._folder / self._model_stem(key), ".safetensors", save(dict(weights), metadata))

    def _model_stem(self, key: str) -> str:
        return f"model-{self._context}-{key[:16]}"


def remove_pictures(folder: Path) -> None:
    """From all saved parts, whichever suite or version of salcheck made them."""
    for path, content in _whole(folder, "part-*.parquet"):
        records = _decode(content)
        if records[0].pictures:
            records[0].pictures.clear()
            _rewrite(path, records)


def _remove(record: Record, stale: Callable[[str], bool]) -> bool:
    """Take out what involves a stale key. Returns whether there was any."""
    before = len(record.pictures), sum(map(len, record.values.values()))
    record.notes = {key: note for key, note in record.notes.items() if not stale(key)}
    record.pictures = {k: v for k, v in record.pictures.items() if not any(map(stale, k[0]))}
    record.values = {
        comparison: kept
        for comparison, columns in record.values.items()
        if not any(map(stale, comparison))
        if (kept := {column: v for column, v in columns.items() if not stale(column[1])})
    }
    return before != (len(record.pictures), sum(map(len, record.values.values())))


def _rewrite(part: Path, records: list[Record]) -> None:
    if any(record.values or record.pictures for record in records):
        _write(part.with_name(part.name.rpartition("-")[0]), ".parquet", _encode(records))
    part.unlink()


def _write(stem: Path, suffix: str, content: bytes) -> Path:
    path = stem.with_name(f"{stem.name}-{checksum(content)}{suffix}")
    write_atomically(path, content)
    return path


def _whole(folder: Path, pattern: str) -> Iterator[tuple[Path, bytes]]:
    for path in sorted(filter(is_saved_work, folder.glob(pattern))):
        content = path.read_bytes()
        if path.stem.endswith(checksum(content)):
            yield path, content
        else:
            message = f"The saved part {path.name} was damaged, and is computed again."
            warnings.warn(message, stacklevel=2)
            path.unlink()


def is_saved_work(path: Path) -> bool:
    return bool(re.fullmatch(r"(part|model|recheck)-[0-9a-f]{16}-[-0-9a-f]{16,}", path.stem))


def _encode(records: list[Record]) -> bytes:
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows: list[tuple[Any, ...]] = []
    notes: dict[str, Any] = {}
    for record in records:
        notes |= record.notes
        for comparison, columns in record.values.items():
            rows += [
                (*comparison, *column, record.start, v, None, None) for column, v in columns.items()
            ]
        for (comparison, view, row), picture in record.pictures.items():
            rows.append((*comparison, view, None, row, None, picture.shape, picture.tobytes()))
    names = *Comparison._fields, "view", "score", "start", "values", "shape", "picture"
    table = pa.table(
        dict(zip(names, map(list, zip(*rows, strict=True)), strict=True)),
        metadata={"notes": json.dumps(notes)},
    )
    content = io.BytesIO()
    pq.write_table(table, content)
    return content.getvalue()


def _decode(content: bytes) -> list[Record]:
    import pyarrow.parquet as pq

    table = pq.ParquetFile(io.BytesIO(content)).read()
    records = [Record(0, notes=json.loads(table.schema.metadata[b"notes"]))]
    for row in table.to_pylist():
        comparison = Comparison(row["subject"], row["reference"], row["against"])
        if row["picture"] is None:
            values = {(row["view"], row["score"]): np.array(row["values"], np.float64)}
            records.append(Record(row["start"], {comparison: values}))
        else:
            picture = np.frombuffer(row["picture"], np.int8).reshape(row["shape"])
            records[0].pictures[comparison, row["view"], row["start"]] = picture
    return records
