"""Makes the maps of one chunk of samples, and keeps those of the models that serve as references.

A sample's trained, rerun and randomized maps all come from calls that are composed and seeded
alike. Only so does an explainer that returns seeded noise come out as unchanged.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

from salcheck.data.samples import Samples
from salcheck.engine.attributions import view_of
from salcheck.engine.batch import attributions
from salcheck.engine.caches import ChunkContext, PassCache, Places
from salcheck.engine.guard import Guard
from salcheck.engine.job import Job, Views
from salcheck.engine.scoring import Maps
from salcheck.engine.valid import valid_parts
from salcheck.model.fast import Tapes
from salcheck.model.runner import Scores
from salcheck.model.variants import Variant, VariantMaker
from salcheck.values import ITSELF, SCORES, TRAINED, Comparison


class MapMaker:
    """`places` grows by what the explainers turn out to read. `kept` maps are not made.

    `costs` has the passes and seconds for one trained map.
    """

    def __init__(self, job: Job, maker: VariantMaker, samples: Samples, guard: Guard) -> None:
        self.job, self._maker, self._guard, self.samples = job, maker, guard, samples
        runner, tapes = maker.runner, Tapes() if job.shares_layers else None
        self.context = ChunkContext(job.pool, runner.anatomy.channel_axis, runner, tapes)
        self.parts = valid_parts(samples.valid)
        self.places: dict[str, Places] = dict(job.places)
        self.costs: dict[str, tuple[float, float]] = {}
        self.kept: Mapping[Comparison, Views] = {}
        self._references: dict[tuple[str, str], dict[str, Maps]] = {}
        self._reference_caches: dict[str, PassCache] = {}

    def cache_for(self, variant: Variant, subjects: Iterable[str], seed: int) -> PassCache:
        places = frozenset(place for key in subjects for place in self.places.get(key, ()))
        return PassCache(seed, self._maker.weights(variant), places)

    def explain(
        self, comparison: Comparison, cache: PassCache, samples: Samples, moved: bool = False
    ) -> Views:
        """Samples that are `moved` have other inputs than the chunk's own."""
        subject = comparison.subject
        if kept := self.kept.get(comparison):
            return {view: kept[view].to(samples.inputs.device) for view in self.job.views(subject)}
        context = replace(self.context, tapes=None, once=None) if moved else self.context
        with self._guard(subject):
            plugin, most = self.job.plugin(subject), self.job.most_passes.get(subject, math.inf)
            found, places, cost = attributions(plugin, samples, context, cache, most)
        if comparison[1:] == (TRAINED, ITSELF):
            self.costs[subject] = cost[0] / len(samples), cost[1] / len(samples)
        self.places[subject] = self.places.get(subject, frozenset()) | places
        axis = self.context.channel_axis
        return {view: view_of(found, view, samples, axis) for view in self.job.views(subject)}

    def reference(self, subject: str, model: str) -> dict[str, Maps]:
        if (subject, model) not in self._references:
            own = Comparison(subject, model, ITSELF)
            views = self.explain(own, self.reference_cache(model), self.samples)
            self._references[subject, model] = {v: Maps(m, self.parts) for v, m in views.items()}
        return self._references[subject, model]

    def reference_cache(self, model: str) -> PassCache:
        if model not in self._reference_caches:
            job = self.job
            self._reference_caches[model] = self.cache_for(
                job.variants[model], job.explainers, job.seed
            )
        return self._reference_caches[model]

    def any_maps(self) -> tuple[str, Maps]:
        """Some to try the metrics and measures on: a subject's, or else the inputs."""
        for (subject, model), views in self._references.items():
            if model == TRAINED:
                return subject, views["magnitude"]
        inputs, axis = self.samples.inputs, self.context.channel_axis
        return "", Maps(view_of(inputs, "magnitude", self.samples, axis), self.parts)

    def scores(self, cache: PassCache, samples: Samples) -> Scores:
        """The model's own output, which an explainer's pass has mostly given already."""
        if cache.scores is None:
            tapes = self.context.tapes
            tape = tapes.get(SCORES, not cache.weights) if tapes else None
            cache.scores = self._maker.runner.predict(cache.weights, samples, tape)
        return cache.scores
