"""Runs units in one process, in smaller pieces when memory runs out."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby

from salcheck.data.samples import Samples
from salcheck.engine.chunk import Chunk
from salcheck.engine.guard import Guard, Starved
from salcheck.engine.job import Job, Record, Unit
from salcheck.model.rows import is_out_of_memory
from salcheck.model.runner import Runner
from salcheck.model.variants import VariantMaker
from salcheck.seeding import borrowed
from salcheck.values import Comparison, Problem

KEPT_DRAW_BYTES = 512 << 20
SECONDS_A_RECORD, MOST_VARIANTS_A_RECORD = 2.0, 16


class Worker:
    def __init__(self, job: Job, maker: VariantMaker | None = None) -> None:
        self.maker = maker or VariantMaker(Runner(job.subject), job.pool, job.seed)
        self.maker.spare_bytes = KEPT_DRAW_BYTES if job.several_chunks else 0
        self._job, self._rows = job, self.maker.runner.anatomy.rows
        self._chunk: Chunk | None = None
        self._starved: dict[str, Problem] = {}

    def go_on_with(self, job: Job) -> None:
        """A later form of the job, with its variants. The maps at hand stay."""
        self._job = job
        if self._chunk is not None:
            self._chunk.go_on_with(job)

    def rehearse(self, samples: Samples) -> Record:
        while True:
            with self._making_room(), borrowed():
                return self._chunk_for(samples[: self._rows.most]).rehearse()

    def run(self, unit: Unit) -> Iterator[Record]:
        samples, left = unit.samples, dict.fromkeys(unit.comparisons)
        while len(samples) <= self._rows.most:
            with self._making_room():
                self._chunk_for(samples).take_up(unit)
                for record in self._by_the_clock(self._chunk_for(samples), list(left)):
                    yield record
                    for comparison in record.finished:
                        del left[comparison]
                return
        start = 0
        while start < len(samples):
            piece = samples[start : start + self._rows.most]
            yield from self.run(Unit(piece, list(left), unit.failed, {}, unit.measured))
            start += len(piece)

    def _by_the_clock(self, chunk: Chunk, comparisons: list[Comparison]) -> Iterator[Record]:
        """A chunk scores many variants together, so it gets only as many as are soon done."""
        variants = self._job.variants
        varied = [each for each in comparisons if each.against in variants]
        yield from chunk.run([each for each in comparisons if each.against not in variants])
        groups = [list(group) for _, group in groupby(varied, lambda each: each.against)]
        count = 1
        while groups:
            began = time.perf_counter()
            records = list(chunk.run([each for group in groups[:count] for each in group]))
            records[-1].seconds = time.perf_counter() - began
            yield from records
            del groups[:count]
            fitting = int(SECONDS_A_RECORD * count / records[-1].seconds)
            count = min(MOST_VARIANTS_A_RECORD, max(1, fitting))

    def _chunk_for(self, samples: Samples) -> Chunk:
        """The latest chunk is kept: the next unit often needs the same trained maps."""
        kept = self._chunk
        if kept is None or (kept.samples.start, len(kept.samples)) != (samples.start, len(samples)):
            self._chunk = kept = None
            guard = Guard(self._rows.most > 1, self._starved)
            self._chunk = kept = Chunk(self._job, self.maker, samples, guard)
        return kept

    @contextmanager
    def _making_room(self) -> Iterator[None]:
        """A block that runs out of memory ends quietly, to be tried again."""
        try:
            yield
        except Starved as starved:
            self._chunk, self._starved[starved.key] = None, starved.problem
            self._rows.restore()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self._chunk = None
            self._rows.halve()
