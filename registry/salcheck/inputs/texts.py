"""Strings, pairs of strings and token ids as data."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from salcheck.data.arrays import RowReader
from salcheck.data.columns import check_length
from salcheck.data.dataset import Data
from salcheck.data.text import Text
from salcheck.errors import SalcheckError, user_code
from salcheck.signatures import parameters_of

_SPECIALS = {"mask": "mask_token_id", "unknown": "unk_token_id", "padding": "pad_token_id"}
# Tokenizers that know no limit give a huge number.
MOST_TOKENS = 100_000


def data_for(
    model: nn.Module,
    inputs: Any,
    labels: Any = None,
    groups: Any = None,
    masks: Any = None,
    extra_inputs: Any = None,
    valid: Any = None,
    tokenizer: Any = None,
    max_tokens: int | None = None,
) -> Data:
    """The samples of a run, of any kind."""
    read = partial(data_for, model, tokenizer=tokenizer, max_tokens=max_tokens)
    if tokenizer is not None and not hasattr(tokenizer, "all_special_ids"):
        raise SalcheckError(
            f"tokenizer: expected one of transformers, not {type(tokenizer).__name__}. With another"
            " kind, pass the token ids as the inputs."
        )
    if (texts := _texts(inputs)) is not None:
        encoded = _encoded(texts, tokenizer, _limit(model, tokenizer, max_tokens))
        columns, text = _padded(encoded, tokenizer, read)
        masks, valid = (
            None if each is None else _over_tokens(each, encoded, columns, name)
            for name, each in (("masks", masks), ("valid", valid))
        )
        inputs = {name: rows for name, rows in columns.items() if _takes(model, tokenizer, name)}
    if isinstance(inputs, Mapping) and "input_ids" in inputs:
        extra_inputs = {k: v for k, v in inputs.items() if k != "input_ids"} | (extra_inputs or {})
        inputs = inputs["input_ids"]
    rows = RowReader(inputs, tokens=True)
    data = Data.of(rows, labels, groups, masks, extra_inputs, valid)
    if not rows.are_tokens:
        if tokenizer is not None:
            raise SalcheckError("tokenizer: the inputs are neither texts nor token ids.")
        return data
    if max_tokens is not None and texts is None:
        raise SalcheckError("max_tokens: it cuts texts, and the inputs are token ids.")
    text = _of_ids(data, tokenizer, read) if texts is None else text
    for sample in (text.words.amax(1) < 0).nonzero()[:1, 0].tolist():
        raise SalcheckError(f"inputs: text {sample} is empty: it has no token to explain.")
    if tokenizer is not None:
        ids = {name: getattr(tokenizer, key) for name, key in _SPECIALS.items()}
        specials = {name: number for name, number in ids.items() if number is not None}
        text = replace(text, specials=specials, name_of=tokenizer.decode)
    return replace(data, text=text)


def _texts(inputs: Any) -> list[tuple[str, ...]] | None:
    """None if the inputs are something else."""
    if isinstance(inputs, str):
        raise SalcheckError("inputs: expected a list of texts. Put this one in a list.")
    if hasattr(inputs, "to_numpy") or isinstance(inputs, np.ndarray):
        inputs = np.asarray(inputs).tolist() if np.asarray(inputs).dtype.kind in "OU" else None
    if not isinstance(inputs, Sequence):
        return None
    texts = [tuple(each) if isinstance(each, list | tuple) else (each,) for each in inputs]
    if not any(isinstance(parts[0], str) for parts in texts if parts):
        return None
    for sample, parts in enumerate(texts):
        if len(parts) not in (1, 2) or not all(isinstance(part, str) for part in parts):
            raise SalcheckError(
                f"inputs: sample {sample} is {inputs[sample]!r:.60}, not a text or a pair of texts."
            )
        if not all(part.strip() for part in parts):
            raise SalcheckError(f"inputs: text {sample} is empty. Take it out.")
    return texts


def _limit(model: nn.Module, tokenizer: Any, asked: int | None) -> int:
    if tokenizer is None:
        raise SalcheckError("inputs: they are texts, so they need the model's `tokenizer`.")
    if not tokenizer.is_fast:
        raise SalcheckError("tokenizer: only a fast one knows where its tokens lie in the text.")
    positions = getattr(getattr(model, "config", None), "max_position_embeddings", None) or 0
    most: int = min(tokenizer.model_max_length, positions if positions > 0 else MOST_TOKENS)
    least = tokenizer.num_special_tokens_to_add(pair=True) + 1
    if asked is not None and not (isinstance(asked, int) and least <= asked <= most):
        raise SalcheckError(f"max_tokens: expected from {least} to {most}, not {asked!r}.")
    return asked or most


def _encoded(texts: list[tuple[str, ...]], tokenizer: Any, limit: int) -> list[dict[str, Any]]:
    """For each text, the tokenizer's columns and what else is known of its tokens."""
    encoded = []
    for sample, parts in enumerate(texts):
        with user_code(f"tokenizer: text {sample}"):
            whole = tokenizer(*parts, verbose=False)
            is_cut = len(whole["input_ids"]) > limit
            found = tokenizer(*parts, truncation=True, max_length=limit) if is_cut else whole
        tokens = found.encodings[0]
        words, pieces, ends, known = [], [], [0, 0], dict[Any, int]()
        for token, part, word, (_, stop) in zip(
            tokens.tokens, tokens.sequence_ids, tokens.word_ids, tokens.offsets, strict=True
        ):
            words.append(-1 if part is None else known.setdefault((part, word), len(known)))
            pieces.append(f" {token} " if part is None else parts[part][ends[part] : stop])
            if part is not None:
                ends[part] = max(stop, ends[part])
        # Places in a pair count as if its second text followed the first after one character.
        starts = [0 if part != 1 else len(parts[0]) + 1 for part in tokens.sequence_ids]
        spans = [
            (a + start, b + start) for (a, b), start in zip(tokens.offsets, starts, strict=True)
        ]
        columns = {"attention_mask": [1] * len(words), **found}
        encoded.append(
            {"columns": columns, "words": words, "pieces": pieces, "spans": spans, "cut": is_cut}
            | {"size": len(" ".join(parts))}
        )
    return encoded


def _padded(
    encoded: list[dict[str, Any]], tokenizer: Any, read: Any
) -> tuple[dict[str, Tensor], Text]:
    length = max(len(each["words"]) for each in encoded)

    def padded(row: list[Any], filler: Any) -> list[Any]:
        padding = [filler] * (length - len(row))
        return [*padding, *row] if tokenizer.padding_side == "left" else [*row, *padding]

    fillers = {"input_ids": tokenizer.pad_token_id or 0}
    fillers |= {"token_type_ids": tokenizer.pad_token_type_id}
    if tokenizer.pad_token_id is None:
        fillers["input_ids"] = tokenizer.eos_token_id or 0
    columns = {
        name: torch.tensor(
            [padded(each["columns"][name], fillers.get(name, 0)) for each in encoded]
        )
        for name in encoded[0]["columns"]
    }
    return columns, Text(
        torch.tensor([padded(each["words"], -1) for each in encoded]),
        columns["attention_mask"].bool(),
        read,
        [padded(each["pieces"], "") for each in encoded],
        truncated=tuple(sample for sample, each in enumerate(encoded) if each["cut"]),
    )


def _takes(model: nn.Module, tokenizer: Any, name: str) -> bool:
    """Hugging Face's models accept any keyword, even those that they do not use."""
    own = parameters_of(model.forward)
    is_open = any(each.kind is each.VAR_KEYWORD for each in own.values())
    is_usual = name in tokenizer.model_input_names and "attention_mask" not in own
    return name == "input_ids" or name in own or (is_open and is_usual)


def _over_tokens(
    given: Any, encoded: list[dict[str, Any]], columns: dict[str, Tensor], name: str
) -> Any:
    """Masks from a list of spans of characters for each text, or of a value for each token."""
    if not isinstance(given, list | tuple):
        return given
    check_length(len(given), len(encoded), name)
    real, rows = columns["attention_mask"].bool(), []
    for sample, (marks, each) in enumerate(zip(given, encoded, strict=True)):
        row = torch.zeros(real.shape[1])
        with user_code(f"{name}: sample {sample}"):
            values = torch.as_tensor(marks).float()
        spans = torch.tensor(each["spans"])
        if values.shape == row.shape:
            row = values
        elif values.shape == spans.shape[:1]:
            row[real[sample]] = values
        elif not len(values) or (values.shape[1:] == (2,) and (values[:, 0] < values[:, 1]).all()):
            starts, stops = values.view(-1, 2).T
            if (starts >= each["size"]).any():
                raise SalcheckError(
                    f"{name}: sample {sample} has a span that begins after its text, which has"
                    f" {each['size']} characters."
                )
            row[real[sample]] = ((spans[:, :1] < stops) & (starts < spans[:, 1:])).any(1).float()
        else:
            raise SalcheckError(
                f"{name}: sample {sample} should be a list of spans of characters, as"
                f" [[0, 4], [9, 12]], or a value for each of its {len(spans)} tokens."
            )
        rows.append(row)
    return torch.stack(rows)


def _of_ids(data: Data, tokenizer: Any, read: Any) -> Text:
    every = np.arange(len(data.inputs))
    ids, mask = data.inputs.read(every), data.extras.get("attention_mask")
    real = mask.read(every) != 0 if mask is not None and mask.shape == data.inputs.shape else None
    counts, pieces = torch.ones_like(ids, dtype=torch.bool), None
    if tokenizer is not None:
        # A word that the vocabulary lacks is a word all the same.
        special = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
        special |= {tokenizer.eos_token_id, tokenizer.pad_token_id} - {None}
        counts = ~torch.isin(ids, torch.tensor(sorted(special), dtype=ids.dtype))
        with user_code("tokenizer"):
            pieces = [[f" {t}" for t in tokenizer.convert_ids_to_tokens(r)] for r in ids.tolist()]
    counts &= True if real is None else real
    return Text((counts.cumsum(1) - 1).where(counts, -1), real, read, pieces)
