"""Runs units in one process, in smaller pieces when memory runs out."""

import gc
import time
from collections.abc import Iterator
from itertools import groupby

import torch

from salcheck.data.samples import Samples
from salcheck.engine.chunk import Chunk
from salcheck.engine.job import Job, Record, Unit
from salcheck.model.devices import is_out_of_memory
from salcheck.model.runner import Runner
from salcheck.model.variants import VariantMaker
from salcheck.seeding import borrowed
from salcheck.values import Comparison

KEPT_DRAW_BYTES = 512 << 20
SECONDS_A_RECORD, MOST_VARIANTS_A_RECORD = 2.0, 16


class Worker:
    def __init__(self, job: Job, maker: VariantMaker | None = None) -> None:
        self.maker = maker or VariantMaker(Runner(job.subject), job.pool, job.seed)
        self.maker.spare_bytes = KEPT_DRAW_BYTES if job.several_chunks else 0
        self._job = job
        self._chunk: Chunk | None = None

    def go_on_with(self, job: Job) -> None:
        """A later form of the job, with its variants. The maps at hand stay."""
        self._job = job
        if self._chunk is not None:
            self._chunk.go_on_with(job)

    def rehearse(self, samples: Samples) -> Record:
        while True:
            try:
                with borrowed():
                    return self._chunk_for(samples[: self.maker.runner.rows]).rehearse()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            self._shrink(len(samples))

    def run(self, unit: Unit) -> Iterator[Record]:
        samples, left, runner = unit.samples, dict.fromkeys(unit.comparisons), self.maker.runner
        if len(samples) <= runner.rows:
            try:
                chunk = self._chunk_for(samples)
                chunk.take_up(unit)
                for record in self._by_the_clock(chunk, unit.comparisons):
                    yield record
                    for comparison in record.finished:
                        del left[comparison]
                return
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                del chunk
            self._shrink(len(samples))
        size = runner.rows
        for start in range(0, len(samples), size):
            yield from self.run(
                Unit(samples[start : start + size], list(left), unit.failed, {}, unit.measured)
            )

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
            self._chunk = kept = Chunk(self._job, self.maker, samples)
        return kept

    def _shrink(self, samples: int) -> None:
        runner = self.maker.runner
        if runner.rows == 1:
            raise MemoryError("there is not enough memory for even one sample")
        runner.rows = max(1, (samples if samples > 1 else runner.rows) // 2)
        self._chunk = None
        gc.collect()
        torch.cuda.empty_cache()
