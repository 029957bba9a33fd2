"""Checks that salcheck and a peer gave the same answers."""

import numpy as np

from salcheck.stats.cells import cell
from salcheck.stats.scales import Change, Levels
from salcheck.stats.verdicts import FAILING

# The fast path moves single values by rounding, as ReLUs near zero flip.
TOLERANCE = 0.02
# Instabilities differ by their random draws. Quantus's subsets are of single values: not compared.
OF_MEASURES = {"deletion": 0.02, "insertion": 0.02, "gini": 1e-3, "mean": 0.1, "max": 0.1}
# Their zeros are tied, and Quantus takes ties in another order, so their curves are not compared.
TIED = ["gradcam", "hirescam"]
THRESHOLD = 0.5


def pairs_gap(result, expected, only_shared=False):
    """The largest gap in any pair. With `only_shared`, the two may differ in their repeats."""
    ours = _values(result.pairs, "explainer", "stage", "metric", "repeat")
    assert only_shared or ours.keys() == expected.keys(), ours.keys() ^ expected.keys()
    a, b = np.array([(ours[key], expected[key]) for key in ours if key in expected]).swapaxes(0, 1)
    np.testing.assert_allclose(a, b, atol=TOLERANCE)
    assert np.isfinite(a).mean() > 0.5, "most maps are constant"
    return np.nanmax(np.abs(a - b))


def measures_gap(result, expected):
    """Instabilities are compared by their ratio, after the mean over explainers and photos."""
    ours, gaps = _values(result.sample_measures, "explainer", "measure"), []
    for measure, tolerance in OF_MEASURES.items():
        left_out = TIED if measure in ("deletion", "insertion") else []
        keys = [key for key in expected if key[1] == measure and key[0] not in left_out]
        a, b = (np.array([side[key] for key in keys]) for side in (ours, expected))
        is_relative = measure in ("mean", "max")
        gaps.append(np.abs(np.log(a.mean() / b.mean()) if is_relative else a - b).max())
        assert gaps[-1] <= tolerance, (measure, a, b)
    return max(gaps)


def compare_verdicts(result, expected, repeats):
    """Judges the loop's values by salcheck's rules, and says in words how the verdicts agree."""
    table = result.summary.copy()
    table["loop"] = [_verdict(row, expected, repeats) for row in table.itertuples()]
    sides = table[["verdict", "loop"]]
    opposed = sides.isin(FAILING).any(axis=1) & (sides == "sensitive").any(axis=1)
    assert not opposed.any(), table[opposed]
    outcomes = table.groupby(["explainer", "metric"], observed=True)[["verdict", "loop"]]
    outcomes = outcomes.agg(_outcome)
    differing = outcomes.query("verdict != loop")
    lines = [
        f"salcheck took {table['repeats'].min()} to {table['repeats'].max()} repeats. Verdicts are"
        f" equal in {(table['verdict'] == table['loop']).sum()} of {len(table)} cells, and opposite"
        f" in none. Over all stages they are equal for {len(outcomes) - len(differing)} of"
        f" {len(outcomes)} pairs of explainer and metric."
    ]
    lines += [
        f"{explainer}, {metric}: {ours} by salcheck, {theirs} by the loop."
        for (explainer, metric), ours, theirs in differing.itertuples()
    ]
    return "\n".join(lines)


def _verdict(row, expected, repeats):
    """The loop computes no levels of chance and rerun, so it gets salcheck's."""
    pairs = np.array([expected[row.explainer, row.stage, row.metric, n] for n in range(repeats)])
    levels = Levels(1.0, row.rerun, row.resampled, row.chance, distance=False)
    change = Change(row.model_retained, *np.zeros((2, repeats), bool))
    return cell(pairs, np.arange(pairs.shape[1]), levels, None, change, THRESHOLD)["verdict"]


def _outcome(verdicts):
    """One stage that fails decides, so `repeats="auto"` leaves the others open."""
    if FAILING & set(verdicts):
        return "fails"
    return "passes" if set(verdicts) == {"sensitive"} else "undecided"


def _values(table, *keys):
    return {key: each.to_numpy() for key, each in table.groupby([*keys], observed=True)["value"]}
