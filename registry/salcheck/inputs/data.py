"""The samples that a suite's [data] table describes."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from salcheck.data.columns import check_spelling
from salcheck.errors import SalcheckError, located
from salcheck.inputs.arrays import as_array, open_array
from salcheck.inputs.data_table import DataTable
from salcheck.inputs.features import feature_columns, read_features, training_order
from salcheck.inputs.groups import refuse_ungrouped_people
from salcheck.inputs.labels import class_indices, own_class_indices
from salcheck.inputs.masks import load_masks
from salcheck.inputs.metadata import Column, Metadata, column_of_values, label_column
from salcheck.inputs.models import LoadedModel
from salcheck.inputs.paths import find_entry
from salcheck.inputs.preparation import RowReader, input_reader
from salcheck.inputs.probe import Probe
from salcheck.inputs.readers import ArrayReader
from salcheck.inputs.rows import LazyRows, Rows, held_or_streamed
from salcheck.inputs.selection import in_split, split_names, spread
from salcheck.inputs.sheets import Sheet
from salcheck.inputs.sources import Items, Source, open_source

__all__ = ["DataTable", "LoadedData", "groups_by_split", "load_data"]

_GROUP_NAMES = ("group", "groups")


@dataclass
class LoadedData:
    """The chosen samples, in the order of their source. `ids` are their rows in it."""

    inputs: Tensor | LazyRows
    labels: NDArray[np.int64] | None
    groups: NDArray[np.str_] | None
    masks: Tensor | LazyRows | None
    valid: Tensor | LazyRows | None
    extra_inputs: dict[str, Tensor]
    ids: Rows
    names: list[str] | None
    class_names: list[str] | None
    feature_names: list[str] | None


def load_data(
    table: DataTable,
    base: Path,
    model: LoadedModel | None = None,
    seed: int = 0,
    explained: DataTable | None = None,
) -> LoadedData:
    """Choose and read the samples. The model settles layout, channels and class order.

    Training data gets its features in the order of the `explained` samples.
    """
    source = open_source(table, base)
    metadata = Metadata(source, table, base)
    with located("data.labels"):
        labels = label_column(metadata, table)
    with located("data.group"):
        groups = metadata.column(table.group, _GROUP_NAMES) if table.group else None
    rows = _choose_rows(table, metadata, labels, groups, seed)
    if table.group is None:
        with located("data.group"):
            refuse_ungrouped_people(metadata, labels, rows)
    extra_inputs = _extra_inputs(table, metadata, rows)
    probe = Probe(model.model if model else None, extra_inputs)

    with located("data.factory" if table.factory else "data.inputs"):
        samples, feature_names = _samples(source, table, rows)
        read = input_reader(samples, rows, table, model.preprocess if model else None, probe)
        if explained and feature_names and isinstance(read, ArrayReader):
            wanted = _feature_names(explained, base)
            if wanted and (order := training_order(feature_names, wanted)):
                read, feature_names = replace(read, feature_order=order), wanted
        inputs = held_or_streamed(read, rows)
        shape = tuple(inputs[0].shape)
    masks, valid = (
        load_masks(key, table, metadata, rows, read, shape) for key in ("masks", "valid")
    )
    with located("data.labels"):
        indices = None
        class_names = table.classes or (model.class_names if model else None)
        if labels := labels or _labels_of_items(source, rows):
            written, count = list(labels.filled(rows, source, "label")), probe.class_count(shape)
            indices, class_names = (
                own_class_indices(written, source.class_names, class_names, count)
                if source.class_names and not table.labels
                else class_indices(written, labels.values, class_names or source.class_names, count)
            )
    return LoadedData(
        inputs=inputs,
        labels=indices,
        groups=groups.values[rows].astype(str) if groups else None,
        masks=masks,
        valid=valid,
        extra_inputs=extra_inputs,
        ids=rows,
        names=[source.names[row] for row in rows] if source.names else None,
        class_names=class_names or source.class_names,
        feature_names=feature_names,
    )


def groups_by_split(table: DataTable, base: Path) -> dict[str, set[str]]:
    """The groups in each split; empty if there are no groups or no splits."""
    if not table.group:
        return {}
    metadata = Metadata(open_source(table, base), table, base)
    if not metadata.has("split"):
        return {}
    rows = metadata.described()
    with located("data.group"):
        groups = metadata.column(table.group, _GROUP_NAMES).values[rows]
        check_spelling(groups)
    splits = split_names(metadata.column("split").values[rows])
    return {split: set(groups[splits == split]) - {""} for split in dict.fromkeys(splits) if split}


def _choose_rows(
    table: DataTable, metadata: Metadata, labels: Column | None, groups: Column | None, seed: int
) -> Rows:
    source, rows = metadata.source, metadata.described()
    if not len(rows):
        raise SalcheckError(f"data: {table.inputs or table.factory} holds no samples.")
    if table.split is not None:
        with located("data.split"):
            rows = in_split(rows, metadata.column("split").values, table.split)
    if groups:
        with located("data.group"):
            check_spelling(groups.filled(rows, source, "group"))
    if table.limit is None or len(rows) <= table.limit:
        return rows

    def at_most(limit: int) -> Rows:
        classes = split_names(labels.values[rows]) if labels else None
        return spread(rows, limit, classes, groups.values[rows] if groups else None, seed)

    with located("data.limit"):
        if labels is None and isinstance(source.inputs, Items):
            targets = source.inputs.attribute("targets")
            if targets is not None and len(targets) == metadata.count:
                labels = column_of_values(targets)
            else:
                # A label costs the reading of its sample, so the spread is taken from a part.
                rows = rows if groups else at_most(max(500, 5 * table.limit))
                labels = _labels_of_items(source, rows)
        return at_most(table.limit)


def _labels_of_items(source: Source, rows: Rows) -> Column | None:
    items = source.inputs
    if not isinstance(items, Items) or items.pair(rows[0])[1] is None:
        return None
    values = np.full(len(items), "", dtype=object)
    values[rows] = column_of_values([items.pair(row)[1] for row in rows]).values
    return Column(values)


def _samples(source: Source, table: DataTable, rows: Rows) -> tuple[RowReader, list[str] | None]:
    """The source's samples and the names of its features; a table becomes an array."""
    if not isinstance(sheet := source.inputs, Sheet):
        if given := table.given("features", "ignore", "header", "decimal"):
            raise SalcheckError(f"`{given[0]}` is for a table of features. Remove it.")
        return sheet, source.feature_names
    columns = feature_columns(sheet, table)
    values = np.zeros((len(sheet), len(columns)))
    values[rows] = read_features(sheet, columns, rows, table.decimal)
    return values, columns


def _feature_names(table: DataTable, base: Path) -> list[str] | None:
    """Found without choosing or converting a sample, since a plan may have sealed them."""
    if table.header is False:
        return None
    source = open_source(table, base)
    if isinstance(source.inputs, Sheet):
        return feature_columns(source.inputs, table)
    return source.feature_names


def _extra_inputs(table: DataTable, metadata: Metadata, rows: Rows) -> dict[str, Tensor]:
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
