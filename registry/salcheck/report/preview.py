"""What a dry run shows."""

from typing import Any

from rich.console import Console

from salcheck.report.facts import imported, is_text, model_and_data
from salcheck.report.text import listing, plain
from salcheck.report.wording import counted

NOTHING_ODD = "Tried on the model: samples are independent, the gradient is whole, and {} count."


def show(run: dict[str, Any], out: Console) -> None:
    model, data = run["model"], run["data"]
    facts = model_and_data(run)
    if not is_text(run):
        facts["channel axis"] = str(data["channel_axis"] or "none")
    if data["accuracy"] is not None:
        facts["accuracy"] = f"{data['accuracy']:.1%}"
    elif data.get("r2") is not None:
        facts["R²"] = f"{data['r2']:z.3f}"
    else:
        facts["performance"] = "unknown: there are no labels, or the task does not use them"
    for explainer in run["suite"]["explainers"]:
        if "layers" in explainer:
            facts[f"{explainer['label']} layer"] = ", ".join(explainer["layers"])
    if labels := imported(run):
        facts["imported maps"] = ", ".join(labels)
    if labels := [measure["label"] for measure in run["suite"]["measures"]]:
        facts["measures"] = ", ".join(labels)
    randomizations = run["suite"]["randomizations"] if run["suite"]["explainers"] else []
    if not randomizations:
        facts["randomizations"] = "none: only the trained model's maps are used"
    for randomization in randomizations:
        if stages := [s for s in run["stages"] if s["randomization"] == randomization["label"]]:
            names = ", ".join(stage["stage"] for stage in stages)
            count = counted(len(stages), "stage")
            repeats = f"{stages[0]['repeats']}{' or more' * bool(stages[0].get('auto'))} repeats"
            facts[randomization["label"]] = f"{count} x {repeats}: {names}"
    facts["device"] = f"{run['execution']['device']}; {run['execution']['path']}"
    training = f", and the training of {run['retrained']} or more models" * bool(run["retrained"])
    facts["estimated time"] = f"about {duration(run['seconds'])}{training}"
    out.print(listing(facts))
    counts = "all tokens but padding and special ones" if is_text(run) else "all positions"
    for finding in model["findings"] or [NOTHING_ODD.format(counts)]:
        out.print(plain(finding))
    for plugin, status, reason in run["problems"]:
        out.print(plain(f"{plugin} {status}: {reason}"))
    for warning in run["warnings"]:
        out.print(plain(f"Warning: {warning}", "yellow"))


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, seconds):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
