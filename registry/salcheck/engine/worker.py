"""Runs units in one process, in smaller pieces when memory runs out."""

import gc
import time
from collections.abc import Iterator
from itertools import groupby

import torch

from salcheck.engine.chunk import Chunk
from salcheck.engine.job import Comparison, Job, Problem, Record, Rows, Unit
from salcheck.model.runner import Runner, is_out_of_memory
from salcheck.model.variants import VariantMaker
from salcheck.seeding import borrowed

KEPT_DRAW_BYTES = 512 << 20
SECONDS_A_RECORD, MOST_VARIANTS_A_RECORD = 2.0, 16


class Worker:
    def __init__(self, job: Job, maker: VariantMaker | None = None) -> None:
        self.job = job
        self.maker = maker or VariantMaker(
            Runner(job.template, *job.probe, job.settings), job.pool, job.settings.seed
        )
        self.maker.spare_bytes = KEPT_DRAW_BYTES if job.several_chunks else 0
        self._chunk: Chunk | None = None
        self._dropped: dict[str, Problem] = {}

    def rehearse(self, rows: Rows, subjects: list[str]) -> Record:
        while True:
            try:
                with borrowed():
                    return self._chunk_for(rows[: self.maker.network.rows]).rehearse(subjects)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            self._shrink(len(rows))

    def run(self, unit: Unit) -> Iterator[Record]:
        self._dropped |= unit.dropped
        began = time.perf_counter()
        for record in self._run(unit.rows, unit.tasks):
            record.seconds = time.perf_counter() - began
            yield record
            began = time.perf_counter()

    def _run(self, rows: Rows, tasks: list[Comparison]) -> Iterator[Record]:
        network, left = self.maker.network, dict.fromkeys(tasks)
        if len(rows) <= network.rows:
            try:
                for record in self._by_the_clock(self._chunk_for(rows), tasks):
                    record.notes["path"] = network.path
                    yield record
                    for task in record.finished:
                        del left[task]
                return
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            self._shrink(len(rows))
        size = network.rows
        for start in range(0, len(rows), size):
            yield from self._run(rows[start : start + size], list(left))

    def _by_the_clock(self, chunk: Chunk, tasks: list[Comparison]) -> Iterator[Record]:
        """A chunk scores many variants together, so it gets only as many as are soon done."""
        varied = [task for task in tasks if task.against in self.job.variants]
        yield from chunk.run([task for task in tasks if task.against not in self.job.variants])
        groups = [list(group) for _, group in groupby(varied, lambda task: task.against)]
        count = 1
        while groups:
            began = time.perf_counter()
            yield from chunk.run([task for group in groups[:count] for task in group])
            each = (time.perf_counter() - began) / count
            del groups[:count]
            count = min(MOST_VARIANTS_A_RECORD, max(1, int(SECONDS_A_RECORD / each)))

    def _chunk_for(self, rows: Rows) -> Chunk:
        """The latest chunk is kept: the next unit often needs the same trained maps."""
        kept = self._chunk
        if kept is None or (kept.rows.start, len(kept.rows)) != (rows.start, len(rows)):
            self._chunk = kept = None
            self._chunk = kept = Chunk(self.job, self.maker, rows, self._dropped)
        return kept

    def _shrink(self, samples: int) -> None:
        network = self.maker.network
        if network.rows == 1:
            raise MemoryError("there is not enough memory for even one sample")
        network.rows = max(1, (samples if samples > 1 else network.rows) // 2)
        self._chunk = None
        gc.collect()
        torch.cuda.empty_cache()
