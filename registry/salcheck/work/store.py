"""Finished values, in memory and, given a folder, on disk as the run goes."""

import io
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from salcheck.network.classifier import Weights
from salcheck.saving import checksum, write_atomically
from salcheck.work.job import Column, Record, Task, Values

SECONDS_BETWEEN_SAVES = 2.0
# Finished values are finite or NaN.
NOT_DONE = np.inf

Facts = dict[str, Any]


class Store:
    def __init__(self, count: int) -> None:
        self.count = count
        self.values: dict[Task, dict[Column, Values]] = {}
        self.pictures: dict[tuple[Task, str, int], NDArray[np.int8]] = {}
        self.notes: dict[str, Any] = {}
        self.damaged: list[str] = []

    def add(self, record: Record) -> None:
        for task, columns in record.values.items():
            for column, values in columns.items():
                part = self._column(task, column)[record.start : record.start + len(values)]
                np.copyto(part, values, where=part == NOT_DONE)
        self.pictures |= record.pictures
        self.notes |= record.notes

    def missing(self, task: Task, columns: list[Column], pictured: list[int]) -> NDArray[np.bool_]:
        """The rows for which a task still has to run."""
        if task not in self.values:
            # Room is made up front: small lasting arrays that were allocated between passes could
            # keep the heap from reusing the large blocks around them.
            room = np.full((len(columns), self.count), NOT_DONE)
            self.values[task] = dict(zip(columns, room, strict=True))
            if columns:
                return np.ones(self.count, bool)
        rows = np.zeros(self.count, bool)
        for column in columns:
            rows |= self._column(task, column) == NOT_DONE
        rows[[row for row in pictured if (task, "magnitude", row) not in self.pictures]] = True
        return rows

    def model(self, key: str, make: Callable[[], tuple[Weights, Facts]]) -> tuple[Weights, Facts]:
        return make()

    def flush(self) -> None:
        """Nothing leaves memory."""

    def _column(self, task: Task, column: Column) -> Values:
        known = self.values.setdefault(task, {})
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

    def resume(self) -> None:
        for path in sorted(self._folder.glob(f"part-{self._context}-*.parquet")):
            self._parts += 1
            if (content := self._whole(path)) is not None:
                for record in _decode(content):
                    super().add(record)

    def add(self, record: Record) -> None:
        super().add(record)
        self._unsaved.append(record)
        if time.monotonic() - self._saved_at > SECONDS_BETWEEN_SAVES:
            self.flush()

    def flush(self) -> None:
        records, self._unsaved = self._unsaved, []
        if any(record.values or record.pictures for record in records):
            self._parts += 1
            self._write(f"part-{self._context}-{self._parts:06}", ".parquet", _encode(records))
        self._saved_at = time.monotonic()

    def model(self, key: str, make: Callable[[], tuple[Weights, Facts]]) -> tuple[Weights, Facts]:
        from safetensors import safe_open
        from safetensors.torch import load_file, save

        stem = f"model-{self._context}-{key[:16]}"
        for path in self._folder.glob(f"{stem}-*.safetensors"):
            if self._whole(path) is not None:
                with safe_open(path, "pt") as file:
                    facts = json.loads(file.metadata()["facts"])
                return {name: t.clone() for name, t in load_file(path).items()}, facts
        weights, facts = make()
        self._write(stem, ".safetensors", save(dict(weights), {"facts": json.dumps(facts)}))
        return weights, facts

    def _write(self, stem: str, suffix: str, content: bytes) -> None:
        write_atomically(self._folder / f"{stem}-{checksum(content)}{suffix}", content)

    def _whole(self, path: Path) -> bytes | None:
        content = path.read_bytes()
        if path.stem.endswith(checksum(content)):
            return content
        self.damaged.append(path.name)
        path.unlink()
        return None


def _encode(records: list[Record]) -> bytes:
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows: list[tuple[Any, ...]] = []
    notes: dict[str, Any] = {}
    for record in records:
        notes |= record.notes
        for task, columns in record.values.items():
            rows += [(*task, *column, record.start, v, None, None) for column, v in columns.items()]
        for (task, view, row), picture in record.pictures.items():
            rows.append((*task, view, None, row, None, picture.shape, picture.tobytes()))
    names = *Task._fields, "view", "score", "start", "values", "shape", "picture"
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
        task = Task(row["subject"], row["reference"], row["against"])
        if row["picture"] is None:
            values = {(row["view"], row["score"]): np.array(row["values"], np.float64)}
            records.append(Record(row["start"], {task: values}))
        else:
            picture = np.frombuffer(row["picture"], np.int8).reshape(row["shape"])
            records[0].pictures[task, row["view"], row["start"]] = picture
    return records
