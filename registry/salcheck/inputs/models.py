"""The [model] table of a suite, and the model that it describes."""

import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator
from torch import Tensor, nn

from salcheck.errors import SalcheckError, located
from salcheck.inputs.checkpoints import fit_state_dict, read_checkpoint, read_weights, state_dicts
from salcheck.inputs.factories import call_factory
from salcheck.inputs.hub import LoadedModel, load_from_hub, tokenizer_from_hub, under_current_names
from salcheck.inputs.paths import find_entry
from salcheck.schema import Table, listed

__all__ = ["LoadedModel", "ModelTable", "load_model"]


class ModelTable(Table):
    """Where the model comes from."""

    factory: str | None = None
    arguments: dict[str, Any] = Field(default_factory=dict)
    none: Annotated[list[str], BeforeValidator(listed)] = []
    weights: str | None = None
    hub: str | None = None
    tokenizer: str | None = None

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if bool(self.factory) == bool(self.hub):
            raise ValueError(
                'give either factory = "net.py:Net" (your code that builds the model) or '
                'hub = "timm/resnet18.a1_in1k" (a name or a folder).'
            )
        if twice := [name for name in self.none if name in self.arguments]:
            raise ValueError(f"{twice[0]!r} is in both `arguments` and `none`. Keep one.")
        return self


def load_model(table: ModelTable, base: Path, task: str | None = None) -> LoadedModel:
    """Build the model and load its weights. Paths are relative to the folder `base`."""
    with located("model.weights"):
        file, entry = (None, None) if table.weights is None else find_entry(table.weights, base)
    arguments = table.arguments | dict.fromkeys(table.none)
    if table.hub:
        with located("model.hub"):
            loaded = load_from_hub(table.hub, base, arguments, file is None, task)
    else:
        with located("model.factory"):
            model = call_factory(str(table.factory), arguments, base)
            if not isinstance(model, nn.Module):
                raise SalcheckError(
                    f"{table.factory} returned a {type(model).__name__}, not a torch.nn.Module."
                )
        loaded = LoadedModel(model)
    if table.tokenizer:
        with located("model.tokenizer"):
            loaded.tokenizer = _tokenizer(table.tokenizer, base)
    if file:
        with located("model.weights"):
            loaded.model.load_state_dict(_weights(file, entry, loaded.model))
    loaded.model.eval()
    return loaded


def _tokenizer(reference: str, base: Path) -> Any:
    if not re.fullmatch(r"(.*\.py|[\w.]+):[\w.]+", reference):
        return tokenizer_from_hub(reference, base)
    tokenizer = call_factory(reference, {}, base)
    if not hasattr(tokenizer, "all_special_ids"):
        raise SalcheckError(
            f"{reference} returned a {type(tokenizer).__name__}, not a tokenizer of transformers."
        )
    return tokenizer


def _weights(file: Path, entry: str | None, model: nn.Module) -> dict[str, Tensor]:
    try:
        return read_weights(f"{file}:{entry}" if entry else file, model)
    except SalcheckError:
        if not type(model).__module__.startswith("transformers."):
            raise
        stored = state_dicts(read_checkpoint(file)).items()
        renamed = {nest.rstrip("."): under_current_names(state, model) for nest, state in stored}
        if not any(renamed.values()):
            raise
        return fit_state_dict(renamed, model, entry)
