"""What was run, in words: the task, the model and the data of a run's record."""

from typing import Any

from salcheck.report.wording import counted, joined, number
from salcheck.values import LOOKS

Run = dict[str, Any]

# Version 0.1.0 knew one task, and did not record it.
_FIRST_TASK: dict[str, Any] = {
    "name": "classification",
    "label": "classification",
    "description": "The logit of a class.",
    "package": None,
    "version": None,
    "options": {},
    "target": "class",
}


def task_of(run: Run) -> dict[str, Any]:
    return dict(run.get("task", _FIRST_TASK))


def imported(run: Run) -> list[str]:
    """The labels of the maps that were made elsewhere."""
    return [maps["label"] for maps in run["suite"].get("maps", ())]


def is_text(run: Run) -> bool:
    return "text" in run["data"]


def is_ranking(run: Run) -> bool:
    return "ranking" in run


def level(run: Run, randomization: str) -> str:
    """That of a randomization's intervals, which are wider where they were looked at repeatedly."""
    is_auto = any(s.get("auto") for s in run["stages"] if s["randomization"] == randomization)
    return f"{1 - 0.05 / len(LOOKS):.0%}" if is_auto else "95%"


def levels(run: Run) -> str:
    return " or ".join(sorted({level(run, stage["randomization"]) for stage in run["stages"]}))


def stage_names(run: Run, randomization: str) -> list[str]:
    return [stage["stage"] for stage in run["stages"] if stage["randomization"] == randomization]


def headline(run: Run) -> str:
    data = run["data"]
    text = f"{run['model']['class']} ({task_of(run)['label']})"
    if run["suite"].get("precision") == "bfloat16":
        text += " in bfloat16"
    text += f" on {counted(data['samples'], 'sample')}"
    if data["groups"] < data["samples"]:
        text += f" in {counted(data['groups'], 'group')}"
    if data["accuracy"] is not None:
        text += f", accuracy {data['accuracy']:.0%}"
    if data.get("r2") is not None:
        text += f", R² {number(data['r2'])}"
    return text


def model_and_data(run: Run) -> dict[str, str]:
    model, data = run["model"], run["data"]
    classes = "" if model["classes"] is None else f", {counted(model['classes'], 'class')}"
    shape = " × ".join(map(str, data["shape"]))  # noqa: RUF001
    size = f"of up to {counted(data['shape'][0], 'token')}" if is_text(run) else f"of shape {shape}"
    return {
        "model": f"{model['class']}, {counted(model['parameters'], 'parameter')}{classes}",
        "task": task_of(run)["label"],
        "explained": model["explained"],
        "samples": f"{data['samples']:,} {size}, in {counted(data['groups'], 'group')}",
    }


def sample_title(run: Run, sample: int, target: int) -> str:
    """Such as `#3 cat.png: output 0`, or with the target's name where it is a class."""
    name, word = run["data"]["sample_names"].get(str(sample)), task_of(run)["target"]
    title = f"#{sample} {name}" if name else f"#{sample}"
    # Data may name its classes even where a target is something else, such as a reference.
    names = {} if run["model"]["classes"] is None else run["data"]["class_names"]
    if word == "token" and (token := run["data"]["class_names"].get(str(target))):
        return f"{title}: token {token!r}"
    return f"{title}: {names.get(str(target), f'{word} {target}')}" if word else title


def reuse_note(run: Run) -> str:
    """What a run took from the saved work in its folder."""
    if not (reused := run.get("reused")):
        return ""
    share, parts = reused["share"], []
    if share:
        parts.append(
            "all values" if share == 1 else f"{min(max(share, 0.01), 0.99):.0%} of the values"
        )
    if reused["models"]:
        parts.append(counted(reused["models"], "retrained model"))
    note = f"Reused from saved work: {joined(parts)}." if parts else "No saved work was reused."
    if reused["changed"]:
        note += f" Changed since it was saved: {joined(reused['changed'])}."
    return note
