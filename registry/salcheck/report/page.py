"""A result as one HTML file that needs no network."""

import json
import math
from functools import cache, partial
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from salcheck.report import (
    agreement,
    colours,
    curves,
    facts,
    findings,
    measures,
    scorecard,
    tiles,
    wording,
)
from salcheck.report.cascade import all_cascades
from salcheck.report.chart import Chart
from salcheck.report.matrix import matrices
from salcheck.report.tables import RunTables, grouped, records

# All maps together. At four or five bits a pixel, this keeps the page to a few megabytes.
PIXELS = 5_000_000
# The same for texts, at some 50 bytes a word, and for a notebook.
WORDS, NOTEBOOK_WORDS = 100_000, 20_000


def render(template_name: str, **context: object) -> str:
    """Fill in one of the templates. Every value is escaped."""
    return _templates().get_template(template_name).render(context)


def as_page(result: RunTables) -> bytes:
    cascades = all_cascades(result)
    count = sum(cascade.size for cascade in cascades) or 1
    side = max(16, math.isqrt(PIXELS // count))
    page = render(
        "report.html",
        **_overview(result),
        cells=grouped(records(result.summary), "randomization"),
        cascades=cascades,
        painter=None if facts.is_text(result.run) else tiles.Painter(result.run["data"], side),
        most_words=WORDS // count,
        all_curves=curves.all_curves(result),
        legend=curves.legend(result),
        agreements=grouped(records(result.agreement), "view", "metric"),
    )
    return page.encode(errors="replace")


def as_fragment(result: RunTables) -> str:
    """The findings and matrices for a notebook: no script, and no inputs other than texts."""
    context = _overview(result)
    main = "", *(matrix.randomization for matrix in context["matrices"][:1])
    texts = all_cascades(result) if facts.is_text(result.run) else []
    texts = [cascade for cascade in texts if cascade.randomization in main]
    most_words = NOTEBOOK_WORDS // (sum(cascade.size for cascade in texts) or 1)
    return render("notebook.html", **context, cascades=texts, most_words=most_words)


def saved_note(result: RunTables) -> str:
    """Where the page is, and what of the user's data it holds."""
    if result.folder is None:
        return "Nothing was saved. Give `out` a folder to get the report."
    lines = [f"Report: {wording.printable(result.folder / 'report.html')}"]
    stored = result.pictures["sample"].nunique()
    inputs = "texts" if facts.is_text(result.run) else "inputs"
    if (result.pictures["kind"] == "trained").any():
        lines += [
            f"It embeds {stored} of your {inputs}, as does pictures.parquet beside it. To leave"
            " them out of both, set",
            "`pictures = 0` in the suite; of the page alone, run `salcheck report DIR"
            " --no-pictures`.",
        ]
    else:
        beside = f" pictures.parquet beside it holds {stored}: `pictures = 0` leaves them out."
        lines.append(f"It embeds none of your {inputs}.{beside * bool(stored)}")
    # Kept maps outlast the run that asked for them, so the folder is asked and not the record.
    if any(result.maps_folder.glob("maps-*.safetensors")):
        lines += [
            f"{result.maps_folder.name}/ holds full-size maps of your samples, which can show the"
            " inputs themselves.",
            "`pictures = 0` does not remove them: leave that folder out when you share the result.",
        ]
    return "\n".join(lines)


def _overview(result: RunTables) -> dict[str, Any]:
    return {
        "result": result,
        "run": result.run,
        "matrices": matrices(result),
        "problems": records(result.problems),
        "colour": partial(colours.of_cell, threshold=result.run["suite"]["threshold"]),
    }


def _setting(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


@cache
def _templates() -> Environment:
    made = Environment(
        loader=PackageLoader("salcheck.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    made.globals |= {"facts": facts, "findings": findings, "measures": measures, "colours": colours}
    made.globals |= {"agreement": agreement, "scorecard": scorecard, "OUTCOMES": wording.OUTCOMES}
    made.globals |= {
        "Chart": Chart,
        "grouped": grouped,
        "records": records,
        "interval": wording.interval,
    }
    made.filters |= {"number": wording.number, "counted": wording.counted}
    made.filters |= {"data_url": tiles.data_url, "setting": _setting}
    return made
