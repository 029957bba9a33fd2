"""The samples that a suite's [data] table describes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from salcheck.data.columns import Indices, Labels, check_spelling
from salcheck.data.dataset import Data
from salcheck.errors import SalcheckError, located
from salcheck.inputs.arrays import as_array, open_array
from salcheck.inputs.classes import class_indices, own_class_indices
from salcheck.inputs.columns import Column, column_of_values
from salcheck.inputs.data_table import DataTable
from salcheck.inputs.features import feature_columns, read_features, training_order
from salcheck.inputs.groups import refuse_ungrouped_people
from salcheck.inputs.labels import are_numbers, label_numbers, on_input_grid
from salcheck.inputs.masks import load_masks
from salcheck.inputs.metadata import Metadata, group_column, label_column
from salcheck.inputs.models import LoadedModel
from salcheck.inputs.paths import find_entry
from salcheck.inputs.preparation import Samples, input_reader
from salcheck.inputs.probe import BlankRuns
from salcheck.inputs.readers import ArrayReader, PictureReader
from salcheck.inputs.rows import LazyRows, held_or_streamed
from salcheck.inputs.selection import in_split, split_names, spread
from salcheck.inputs.sheets import Sheet
from salcheck.inputs.sources import Items, Source, open_source
from salcheck.inputs.text_samples import reader_for, text_inputs, text_masks

__all__ = ["DataTable", "LoadedData", "groups_by_split", "load_data"]


@dataclass
class LoadedData:
    """The chosen samples, in the order of their source. `ids` are their rows in it.

    `total` counts the source's samples, and `pool` has the rows that `limit` chose from.
    `read` makes data of them; for texts, by the model's tokenizer.
    """

    inputs: Tensor | LazyRows | list[Any]
    ids: Indices
    extra_inputs: dict[str, Tensor]
    feature_names: list[str] | None
    labels: Labels | None = None
    groups: NDArray[np.str_] | None = None
    masks: Tensor | LazyRows | list[Any] | None = None
    valid: Tensor | LazyRows | list[Any] | None = None
    names: list[str] | None = None
    class_names: list[str] | None = None
    total: int = 0
    pool: Indices | None = None
    read: Callable[..., Data] = Data.of


def load_data(
    table: DataTable,
    base: Path,
    model: LoadedModel | None = None,
    seed: int = 0,
    features_of: DataTable | None = None,
    task: str | None = None,
    explained: str | None = None,
) -> LoadedData:
    """Choose and read the samples. The model settles layout, channels and class order.

    Training data gets its features in the order that they have in `features_of`.
    """
    source = open_source(table, base)
    if task == "detection" and isinstance(source.inputs, Items):
        source.inputs = replace(source.inputs, labelled=False)  # Its items come with boxes.
    metadata = Metadata(source, table, base)
    with located("data.labels"):
        labels = label_column(metadata, table)
    with located("data.group"):
        groups = group_column(metadata, table)
    pool = of_split = _rows_of_split(table, metadata, groups)
    with located("data.limit"):
        pool, pool_labels = _pool_for_limit(pool, table.limit, source, labels, groups, seed)

    given_classes = table.classes or (model.class_names if model else None)
    classes = given_classes or source.class_names
    with located("data.labels"):
        numeric = are_numbers(pool_labels, task, classes, None)
    rows = _limited(pool, table.limit, None if numeric else pool_labels, groups, seed)
    data, read, outputs = _read_inputs(table, metadata, rows, model, features_of, explained)
    # Only the model's output tells whole numbers from classes, and it takes a sample to get that.
    if not numeric and (numeric := are_numbers(pool_labels, task, classes, outputs)):
        rows = _limited(pool, table.limit, None, groups, seed)
        data, read, outputs = _read_inputs(table, metadata, rows, model, features_of, explained)

    if table.group is None:
        with located("data.group"):
            refuse_ungrouped_people(metadata, labels, rows)
    data.total, data.pool = metadata.count, of_split
    data.groups = groups.values[rows].astype(str) if groups else None
    data.names, data.class_names = source.called(rows) if source.names else None, classes
    data.masks, data.valid = (
        load_masks(key, table, metadata, rows, read, tuple(data.inputs[0].shape))
        if read
        else text_masks(key, table, metadata, rows)
        for key in ("masks", "valid")
    )
    with located("data.labels"):
        own = labels.at(rows) if labels else _labels_of_items(source, rows)
        if own and (numeric or are_numbers(own, task, classes, outputs)):
            data.labels = label_numbers(own, source.called(rows), table.decimal)
            if isinstance(read, PictureReader):
                data.labels = on_input_grid(data.labels, read, rows)
        elif own:
            written = list(own.filled(source.called(rows), "label"))
            gives_classes = task in (None, "classification", "multilabel")
            count = max(2, outputs) if outputs and gives_classes else None
            data.labels, data.class_names = (
                own_class_indices(written, source.class_names, given_classes, count)
                if source.class_names and not table.labels
                else class_indices(written, (labels or own).values, classes, count)
            )
    return data


def groups_by_split(table: DataTable, base: Path) -> dict[str, set[str]]:
    """The groups in each split; empty if there are no groups or no splits."""
    if not table.group:
        return {}
    metadata = Metadata(open_source(table, base), table, base)
    rows = metadata.described()
    with located("data.group"):
        if not metadata.has("split") or not (column := group_column(metadata, table)):
            return {}
        check_spelling(groups := column.values[rows])
    splits = split_names(metadata.column("split").values[rows])
    return {split: set(groups[splits == split]) - {""} for split in dict.fromkeys(splits) if split}


def _rows_of_split(table: DataTable, metadata: Metadata, groups: Column | None) -> Indices:
    rows = metadata.described()
    if not len(rows):
        raise SalcheckError(f"data: {table.inputs or table.factory} holds no samples.")
    if table.split is not None:
        with located("data.split"):
            rows = in_split(rows, metadata.column("split").values, table.split)
    if groups:
        with located("data.group"):
            check_spelling(groups.at(rows).filled(metadata.source.called(rows), "group"))
    return rows


def _pool_for_limit(
    rows: Indices,
    limit: int | None,
    source: Source,
    labels: Column | None,
    groups: Column | None,
    seed: int,
) -> tuple[Indices, Column | None]:
    """The rows that `limit` draws from, and their labels if it has to spread over them."""
    if limit is None or len(rows) <= limit:
        return rows, None
    if labels:
        return rows, labels.at(rows) if labels.values.ndim == 1 else None
    if not isinstance(items := source.inputs, Items) or not items.labelled:
        return rows, None
    if (targets := items.attribute("targets")) is not None and len(targets) == len(items):
        return rows, column_of_values(targets).at(rows)
    # A label costs the reading of its sample, so the spread is taken from a part.
    rows = rows if groups else spread(rows, max(500, 5 * limit), None, None, seed)
    return rows, _labels_of_items(source, rows, maps=False)


def _limited(
    rows: Indices, limit: int | None, labels: Column | None, groups: Column | None, seed: int
) -> Indices:
    classes = split_names(labels.values) if labels else None
    with located("data.limit"):
        return spread(
            rows, limit or len(rows), classes, groups.values[rows] if groups else None, seed
        )


def _labels_of_items(source: Source, rows: Indices, maps: bool = True) -> Column | None:
    items = source.inputs
    if not isinstance(items, Items) or not items.labelled:
        return None
    if (first := items.pair(rows[0])[1]) is None or (not maps and as_array([first]).ndim > 2):
        return None
    return column_of_values([items.pair(row)[1] for row in rows])


def _read_inputs(
    table: DataTable,
    metadata: Metadata,
    rows: Indices,
    model: LoadedModel | None,
    features_of: DataTable | None,
    explained: str | None,
) -> tuple[LoadedData, ArrayReader | PictureReader | None, int | None]:
    """The inputs of these rows, their reader unless they are texts, and the number of outputs."""
    extra_inputs = _extra_inputs(table, metadata, rows)
    probe = BlankRuns(model.model if model else None, extra_inputs, explained)
    if model and (found := text_inputs(table, metadata.source, rows, model, probe)) is not None:
        data = LoadedData(found, rows, extra_inputs, None, read=reader_for(model, table))
        first = data.read(found[:1], extra_inputs={k: v[:1] for k, v in extra_inputs.items()})
        extras = {name: each.read(np.arange(1)) for name, each in first.extras.items()}
        probe = BlankRuns(model.model, extras, explained, first.inputs.read(np.arange(1)))
        ids = (
            None if isinstance(found, list) else ArrayReader(found.numpy(), "channels_first", table)
        )
        return data, ids, probe.output_count(first.inputs.shape)
    with located("data.factory" if table.factory else "data.inputs"):
        samples, feature_names = _samples(metadata.source, table, rows)
        read = input_reader(samples, rows, table, model, probe)
        if features_of and feature_names and isinstance(read, ArrayReader):
            wanted = _feature_names(features_of, metadata.base)
            if wanted and (order := training_order(feature_names, wanted)):
                read, feature_names = replace(read, feature_order=order), wanted
        inputs = held_or_streamed(read, rows)
        outputs = probe.output_count(tuple(inputs[0].shape))
    return LoadedData(inputs, rows, extra_inputs, feature_names), read, outputs


def _samples(source: Source, table: DataTable, rows: Indices) -> tuple[Samples, list[str] | None]:
    """The source's samples and the names of its features; a table becomes an array."""
    if not isinstance(sheet := source.inputs, Sheet):
        given = table.given("features", "ignore", "header")
        if given := given or ([] if table.labels else table.given("decimal")):
            raise SalcheckError(f"`{given[0]}` is for a table of features. Remove it.")
        return sheet, source.feature_names
    columns = feature_columns(sheet, table)
    values = np.zeros((len(sheet), len(columns)))
    values[rows] = read_features(sheet, columns, rows, table.decimal)
    return values, columns


def _feature_names(table: DataTable, base: Path) -> list[str] | None:
    """Found without choosing or converting a sample, since a plan may have sealed them."""
    if table.header is False or table.text:
        return None
    source = open_source(table, base)
    if isinstance(source.inputs, Sheet):
        return feature_columns(source.inputs, table)
    return source.feature_names


def _extra_inputs(table: DataTable, metadata: Metadata, rows: Indices) -> dict[str, Tensor]:
    """Floats become float32 and integers int64, as layers and embeddings take them."""
    tensors = {}
    given: dict[str, Any] = metadata.source.extra_inputs | table.extra_inputs
    for keyword, value in given.items():
        with located(f"data.extra_inputs.{keyword}"):
            is_file = isinstance(value, str)
            array = (
                open_array(*find_entry(value, metadata.base), [keyword.lower()])
                if is_file
                else as_array(value)
            )
            metadata.check_length(array, value if is_file else "it")
            kinds = {"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float32}
            if array.dtype.kind not in kinds:
                raise SalcheckError(f"expected numbers, not {array.dtype}.")
            tensors[keyword] = torch.from_numpy(array[rows].astype(kinds[array.dtype.kind]))
    return tensors
