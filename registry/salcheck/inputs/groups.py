"""Doubts about which samples belong together. Counted wrongly, they make intervals too narrow."""

import re
from collections import Counter

from salcheck.data.columns import Indices, bare_name
from salcheck.errors import SalcheckError
from salcheck.inputs.columns import Column, column_of
from salcheck.inputs.metadata import Metadata
from salcheck.inputs.names import fold

_WHO = r"(patient|subject|subj|participant|person|volunteer|donor)s?"
_ID = r"(id|ids|uid|uuid|no|nr|nbr|num|number|name|code|key|identifier|idx|index|#)"
_NAMES_PEOPLE = re.compile(
    rf"{_WHO}|(.*_)?{_WHO}[_. ]?{_ID}|id_?{_WHO}|(pat|pt|sub|usubj)[_.]?id|mrn"
)


def refuse_ungrouped_people(metadata: Metadata, labels: Column | None, rows: Indices) -> None:
    """Stop if a column says that some of these rows come from one patient or subject."""
    tables = list(metadata.sheets)
    if labels and labels.sheet and labels.sheet_rows is not None:
        tables.append((labels.sheet, labels.sheet_rows))
    for sheet, sheet_rows in tables:
        for name in sheet.columns:
            is_label = labels and labels.sheet is sheet and labels.name == name
            if is_label or not _NAMES_PEOPLE.fullmatch(fold(name)):
                continue
            values = column_of(sheet, name, sheet_rows).values[rows]
            people = Counter(bare_name(value) for value in values if value)
            if len(people) < people.total():
                group = name if metadata.has(name) else f"{sheet.origin}:{name}"
                raise SalcheckError(
                    f"the column {name!r} of {sheet.origin} has {len(people)} different values for "
                    f"{people.total()} samples. Samples of one person are not independent, and "
                    f'counting them so can give a false verdict. Set group = "{group}", or '
                    "group = false if they are independent."
                )
