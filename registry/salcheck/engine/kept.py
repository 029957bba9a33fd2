"""Whole maps on disk: written as they come, and read one chunk at a time."""

import json
import re
import shutil
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from salcheck.engine.job import Job, Record, Views
from salcheck.errors import SalcheckError
from salcheck.saving import checksum, write_atomically
from salcheck.values import ITSELF, Comparison, MapFile


def is_map_file(path: Path) -> bool:
    return bool(re.fullmatch(r"maps-[0-9a-f]{16}-[0-9a-f]{16}\.safetensors", path.name))


def read_map_file(path: Path) -> Views | None:
    """None if it is missing or damaged. Its name ends in the hash of its content."""
    from safetensors.torch import load

    content = path.read_bytes() if path.is_file() else b""
    return dict(load(content)) if path.stem.endswith(checksum(content)) else None


class KeptMaps:
    """A file holds the maps of one comparison on one chunk. `context` is as for saved values."""

    def __init__(self, folder: Path, context: str) -> None:
        self._folder, self._stem = folder, f"maps-{context}"
        self.files: dict[Comparison, list[MapFile]] = {}

    def resume(self, stale: Callable[[str], bool]) -> None:
        from safetensors import SafetensorError, safe_open

        for path in sorted(filter(is_map_file, self._folder.glob(f"{self._stem}-*"))):
            try:
                with safe_open(path, "pt") as file:
                    keys, start, stop = json.loads(file.metadata()["holds"])
                    found = MapFile(start, stop, tuple(file.keys()), path.name)
            except SafetensorError, ValueError, LookupError, TypeError:
                _discard(path)
                continue
            if any(map(stale, keys)):
                path.unlink()
            else:
                self.files.setdefault(Comparison(*keys), []).append(found)

    def add(self, record: Record) -> None:
        from safetensors.torch import save

        start, stop = record.start, record.start + record.rows
        for comparison, views in record.maps.items():
            if not self.covers(comparison, list(views), start, stop):
                self._folder.mkdir(exist_ok=True)
                content = save(views, {"holds": json.dumps([comparison, start, stop])})
                name = f"{self._stem}-{checksum(content)}.safetensors"
                write_atomically(self._folder / name, content)
                found = MapFile(start, stop, tuple(views), name)
                self.files.setdefault(comparison, []).append(found)

    def covers(self, comparison: Comparison, views: list[str], start: int, stop: int) -> bool:
        for file in sorted(self._with_views(comparison, views)):
            start = max(start, file.stop) if file.start <= start else start
        return start >= stop

    def check_room(self, size: int) -> None:
        if size and size > (free := shutil.disk_usage(self._folder.parent).free):
            raise SalcheckError(
                f"keep_maps: the maps would take {size / 1e9:,.1f} GB, and the disk has"
                f' {free / 1e9:,.1f} GB free. Keep only the "trained" ones, or use fewer samples.'
            )

    def for_unit(self, job: Job, work: list[Comparison], start: int, stop: int) -> UnitMaps:
        """A subject's maps, if all that the unit needs were made from just this chunk.

        Maps from another chunk were seeded otherwise, and must not be compared with these. And
        if some are made anew, the trained pass has to run anyway, for the others to replay it.
        """
        needed = {each for each in work if job.makes_maps(each)} if self.files else set()
        for subject, reference, against in work if self.files else ():
            subjects = {subject, against} & {*job.explainers, *job.controls}
            needed |= {Comparison(each, reference, ITSELF) for each in subjects}
        found = {
            each: file
            for each in needed
            for file in self._with_views(each, job.views(each.subject))
            if (file.start, file.stop) == (start, stop)
        }
        lacking = {each.subject for each in needed - found.keys()}
        return UnitMaps(self, {k: v for k, v in found.items() if k.subject not in lacking})

    def read(self, comparison: Comparison, file: MapFile) -> Views | None:
        if (views := read_map_file(self._folder / file.name)) is None:
            _discard(self._folder / file.name)
            self.files[comparison] = [each for each in self.files[comparison] if each != file]
        return views

    def _with_views(self, comparison: Comparison, views: list[str]) -> Iterator[MapFile]:
        return (file for file in self.files.get(comparison, ()) if set(views) <= set(file.views))


class UnitMaps(Mapping[Comparison, Views]):
    """Each is read when it is asked for. A worker, which may lack the disk, is sent them all."""

    def __init__(self, kept: KeptMaps, files: dict[Comparison, MapFile]) -> None:
        self._kept, self._files = kept, files

    def __getitem__(self, comparison: Comparison) -> Views:
        if (views := self._kept.read(comparison, self._files[comparison])) is None:
            raise KeyError(comparison)
        return views

    def __iter__(self) -> Iterator[Comparison]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ({each: views for each in self if (views := self.get(each))},)


def _discard(path: Path) -> None:
    warnings.warn(f"The kept maps in {path.name} were damaged, and are made again.", stacklevel=2)
    path.unlink(missing_ok=True)
