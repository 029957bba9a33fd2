"""What the checks can find, and how each finding is mended."""

from dataclasses import dataclass, field

MENDS = {
    "loading": "Make it importable. After editing an entry point, install the package again.",
    "error": "Mend the cause. For a model or input that it is not meant for, raise"
    " salcheck.NotApplicable('the reason').",
    "shape": "An explainer or control returns the inputs' shape, or one channel (batch.resize"
    " enlarges a layer's map). A metric or measure returns one value a map, shape (N,).",
    "dtype": "Return a tensor or NumPy array of real numbers; attributions in floating point.",
    "finite": "Look for a division by zero, or a logarithm or root of a negative number.",
    "seed": "Draw from the rng if you are given one, else from batch.noise(), batch.seeds or the"
    " global generators; never from an unseeded one of your own. Keep no state between calls.",
    "batch": "Reduce and normalize each sample alone: x.flatten(1).amax(1), not x.max(). Keep"
    " the first axis when there is one sample.",
    "position": "Key random draws by sample, with batch.noise() or batch.seeds, and return the"
    " rows in the order given.",
    "changed": "Work on a copy (.clone(), copy.deepcopy). Avoid x *= y and methods like abs_().",
    "hooks": "Remove each hook: `with module.register_forward_hook(hook):` does so by itself.",
    "globals": "Put the setting back before returning: other plugins run in the same process.",
    "signed": "Remove signed=False, or end with .abs() or .relu().",
    "distance": "Declare @salcheck.metric(distance=True) exactly when smaller means more alike.",
    "closest": "A map must be at least as like itself as like any other, and more than like some."
    " A product of maps needs dividing by their norms.",
    "score": "Return one differentiable number a sample, shape (N,), from that sample's output."
    " Where there are `scores`, it is the column that the target names.",
    "stages": "Yield salcheck.Stage objects with distinct names. Each sets one of reinitialize,"
    " retrain and retarget, and gives finite values of the shape it was handed.",
    "effect": "A stage must change weights, labels or targets, or every explainer looks unchanged.",
    "worker": "Create locks, open files and generators inside the call; do not keep them in a"
    " global, a closure or an attribute.",
    "suite": "Mend the suite file, and ship it and the files that it names inside the package.",
    "applies": "Narrow the refusal, or try a model that it is meant for:"
    " salcheck.check(kind, name, model=model, inputs=inputs).",
}


class Fault(Exception):
    """A breach of the contract. `check` is a key of `MENDS`."""

    def __init__(self, check: str, what: str) -> None:
        super().__init__(what)
        self.check = check


@dataclass
class Findings:
    """A check's first fault is kept, with every case in which that check failed."""

    subject: str
    tried: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    faults: dict[str, tuple[str, list[str]]] = field(default_factory=dict)
    notes: set[str] = field(default_factory=set)

    def add(self, fault: Fault, case: str = "") -> None:
        cases = self.faults.setdefault(fault.check, (str(fault), []))[1]
        if case and case not in cases:
            cases.append(case)

    def __str__(self) -> str:
        if self.faults:
            lines = [f"{self.subject} fails {len(self.faults)} of its checks."]
        else:
            lines = [f"{self.subject} passes, on {', '.join(self.tried)}."]
        for check, (what, cases) in self.faults.items():
            where = f", on {', '.join(cases)}" if cases else ""
            lines += [f"  [{check}]{where}: {what.rstrip('.')}.", f"    To mend: {MENDS[check]}"]
        lines += [f"  Does not apply to {case}: {why}" for case, why in self.skipped.items()]
        return "\n".join(lines + [f"  {note}" for note in sorted(self.notes)])
