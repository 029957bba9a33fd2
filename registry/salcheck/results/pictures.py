"""The table of small pictures: a few inputs, and their maps at every stage."""

from collections.abc import Iterator
from itertools import product

import pandas as pd

from salcheck.values import ITSELF, TRAINED, Comparison, Computed, Named

PICTURES = ["kind", "explainer", "view", "randomization", "stage", "sample", "target", "image"]


def pictures(run: Computed) -> pd.DataFrame:
    rows = []
    for row, inputs in run.inputs.items():
        which = int(run.ids[row]), int(run.targets[row])
        rows += [(kind, "", "", "", "", *which, image) for kind, image in inputs.items()]
        for subject in run.subjects:
            shown = product(run.shown_views(subject), _shown(run, subject))
            for view, (kind, randomization, stage, comparison) in shown:
                image = run.maps[comparison, view, row]
                rows.append((kind, subject.label, view, randomization, stage, *which, image))
    return pd.DataFrame(rows, columns=PICTURES)


def _shown(run: Computed, subject: Named) -> Iterator[tuple[str, str, str, Comparison]]:
    is_control = subject in run.controls
    yield "control" if is_control else "trained", "", "", Comparison(subject.key, TRAINED, ITSELF)
    for stage in run.stages_of(subject):
        where = stage.randomization, stage.name
        if stage.reference != TRAINED:
            yield "twin", *where, Comparison(subject.key, stage.reference, ITSELF)
        yield "randomized", *where, Comparison(subject.key, stage.reference, stage.variants[0])
