"""Whether labels are classes or numbers, and the labels that are numbers."""

import numpy as np

from salcheck.data.columns import Indices, Labels, label_array
from salcheck.errors import SalcheckError
from salcheck.inputs.columns import Column
from salcheck.inputs.names import is_number, whole_number
from salcheck.inputs.pictures import grid_of
from salcheck.inputs.readers import PictureReader


def are_numbers(
    labels: Column | None, task: str | None, classes: list[str] | None, outputs: int | None
) -> bool:
    """Whether labels stay as they are written. `classes` and `outputs` are the model's."""
    if labels is None:
        return False
    if labels.values.ndim > 1 and task == "classification":
        raise SalcheckError(
            "a classification needs a class for each sample, or one-hot rows, and each sample has "
            f"{list(labels.values.shape[1:])} numbers. Correct them, or set another `task`."
        )
    if labels.values.ndim > 1 or task == "regression":
        return True
    if labels.one_hot is not None:
        return task == "multilabel"
    written = set(labels.values) - {""}
    if task == "classification" or written <= set(classes or ()):
        return False
    if not all(map(is_number, written)):
        return False
    wholes = set(map(whole_number, written))
    return None in wholes or (outputs == 1 and len(wholes) > 2)


def label_numbers(labels: Column, samples: list[str], decimal: str | None) -> Labels:
    numbers = labels.numbers(decimal)
    for at in np.flatnonzero(~np.isfinite(numbers).reshape(len(numbers), -1).all(1))[:1]:
        written = labels.values[at : at + 1].tolist()[0]
        raise SalcheckError(
            f"{labels.place(int(at), samples)} has the label {written!r:.60}, where finite numbers"
            " are needed. Correct it, or remove the sample."
        )
    return label_array(numbers, len(samples), "labels")


def on_input_grid(label_maps: Labels, reader: PictureReader, rows: Indices) -> Labels:
    """Maps of classes that have their pictures' size get the same resize and crop."""
    if label_maps.ndim < 3 or label_maps.dtype != np.int64:
        return label_maps
    if any(grid_of(reader.picture(row)) != label_maps.shape[1:] for row in rows):
        return label_maps
    return np.stack([reader.pipeline.label_map(each) for each in label_maps])
