"""The samples of a suite whose source holds texts or token ids."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from salcheck.data.columns import Indices
from salcheck.data.dataset import Data
from salcheck.errors import SalcheckError, located
from salcheck.inputs.arrays import as_array
from salcheck.inputs.data_table import DataTable
from salcheck.inputs.folders import Folder
from salcheck.inputs.metadata import Metadata
from salcheck.inputs.models import LoadedModel
from salcheck.inputs.probe import BlankRuns
from salcheck.inputs.readers import take
from salcheck.inputs.sheets import Sheet
from salcheck.inputs.sources import Items, Source
from salcheck.inputs.texts import data_for

_NOT_FOR_TEXT = "resize crop channels layout scale mean std features ignore header"


def reader_for(model: LoadedModel, table: DataTable) -> Callable[..., Data]:
    """It takes the arguments of `Data.of`, and also texts and token ids as the inputs."""
    return partial(data_for, model.model, tokenizer=model.tokenizer, max_tokens=table.max_tokens)


def text_inputs(
    table: DataTable, source: Source, rows: Indices, model: LoadedModel, probe: BlankRuns
) -> list[Any] | Tensor | None:
    """The texts or token ids of these rows. None if the samples are something else."""
    found = _texts(table, source, rows, model) or _token_ids(source, rows, model, probe)
    if found is not None and (given := table.given(*_NOT_FOR_TEXT.split())):
        raise SalcheckError(f"data.{given[0]}: it does not apply to text. Remove it.")
    if table.max_tokens and not isinstance(found, list):
        raise SalcheckError("data.max_tokens: it cuts texts, and the inputs are none.")
    return found


def text_masks(key: str, table: DataTable, metadata: Metadata, rows: Indices) -> list[Any] | None:
    """`masks` or `valid` of texts: a column of spans of characters, or the factory's own."""
    with located(f"data.{key}"):
        if (name := getattr(table, key)) is None:
            if (own := getattr(metadata.source, key)) is None:
                return None
            metadata.check_length(own, f"the factory's {key!r}")
            return [own[row] for row in rows]
        column = metadata.column(name)
        if column.sheet is None or column.sheet_rows is None:
            raise SalcheckError("for texts it names a column of spans, as [[0, 4], [9, 12]].")
        cells = column.sheet.frame[column.name]
        return [_spans(cells.iloc[at], column.sheet.place(at)) for at in column.sheet_rows[rows]]


def _spans(cell: Any, place: str) -> list[list[int]]:
    """An empty cell marks nothing. pandas writes pairs in round brackets."""
    try:
        if isinstance(cell, str):
            cell = json.loads(cell.replace("(", "[").replace(")", "]").strip() or "[]")
        spans = [list(span) for span in ([] if cell is None or cell is np.nan else cell)]
        if all(int(start) == start and 0 <= start < stop for start, stop in spans):
            return spans
    except ValueError, TypeError, OverflowError:
        pass
    raise SalcheckError(
        f"{place} has {cell!r:.60}. Expected spans of characters, each from its start to before"
        " its end, as [[0, 4], [9, 12]]."
    )


def _texts(table: DataTable, source: Source, rows: Indices, model: LoadedModel) -> list[Any] | None:
    inputs = source.inputs
    if table.text:
        if not isinstance(inputs, Sheet):
            raise SalcheckError("data.text: it names a column, and the inputs are no table.")
        if model.tokenizer is None:
            raise SalcheckError("data.text: texts need a tokenizer. Set `tokenizer` in [model].")
        with located("data.text"):
            columns = [inputs.frame[inputs.require(name)] for name in table.text_columns]
            for column in columns:
                for row in rows:
                    _check(column.iloc[row], model, f"{inputs.place(row)}: {column.name!r}")
        return list(zip(*(column.iloc[rows] for column in columns), strict=True))
    if model.tokenizer is None:
        return None
    if isinstance(inputs, Sheet):
        raise SalcheckError(
            f"data.text: name the column of {inputs.origin} that holds the texts. It has"
            f" {', '.join(inputs.columns[:20])}."
        )
    if not isinstance(inputs, Items) or not isinstance(inputs[rows[0]], str):
        return None
    if isinstance(inputs.pair(rows[0])[1], str):
        raise SalcheckError(
            "data.factory: an item has two strings, which may be a pair of texts or a text and its"
            " label. Return a DataFrame, and name its columns as `text`, `text_pair` and `labels`."
        )
    return [inputs[row] for row in rows]


def _check(text: Any, model: LoadedModel, place: str) -> None:
    if not isinstance(text, str) and text is not None and text is not np.nan:
        raise SalcheckError(f"{place} is {text!r:.60}, not a text. Write it as a string.")
    is_written = isinstance(text, str) and text.strip()
    if not is_written or not model.tokenizer.tokenize(text, verbose=False):
        raise SalcheckError(f"{place} is empty. Give it a text, or remove the row.")


def _token_ids(
    source: Source, rows: Indices, model: LoadedModel, probe: BlankRuns
) -> Tensor | None:
    """Whole numbers are ids if the model has a tokenizer, or an embedding and takes no floats."""
    inputs = source.inputs
    has_table = any(isinstance(each, nn.Embedding) for each in model.model.modules())
    if isinstance(inputs, Sheet | Folder) or not has_table:
        return None
    first = inputs[rows[0]]
    if not isinstance(first, Tensor | np.ndarray | list):
        return None
    first = as_array(first)
    if first.ndim != 1 or first.dtype.kind not in "iu":
        return None
    if model.tokenizer is None and probe.accepts(first.shape):
        return None
    with located("data"):
        return torch.from_numpy(take(inputs, rows).astype(np.int64))
