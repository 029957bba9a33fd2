"""Maps made elsewhere, as a plugin that hands them back."""

from torch import Tensor

from salcheck.contracts import Traits
from salcheck.data.arrays import RowReader
from salcheck.engine.attributions import checked_attributions
from salcheck.engine.batch import Batch
from salcheck.engine.setup import Setup
from salcheck.errors import SalcheckError
from salcheck.registry.plugin import Plugin


def imported_plugins(setup: Setup) -> list[Plugin]:
    experiment, plugins = setup.experiment, []
    taken = {plugin.label for plugin in (*experiment.explainers, *(experiment.controls or ()))}
    for label, maps in experiment.maps.items():
        if label in taken:
            raise SalcheckError(f"{maps.name}: an explainer or control has this name too.")
        check_maps(maps, setup)
        blocks = map(maps.read, maps.blocks(setup.chunk_rows))
        signed = any((block.double() < 0).any() for block in blocks)
        options, traits = {"label": label, "content": maps.hash}, Traits(signed, rows_cycle=True)
        plugins.append(Plugin("imported", label, label, _given, options, traits, maps.name))
    return plugins


def check_maps(maps: RowReader, setup: Setup) -> None:
    """They may be shaped like the maps, or like any explainer's attributions."""
    inputs, rows = setup.data.inputs, len(setup.indices)
    if len(maps) != rows:
        each = f", each with {setup.per_sample} top classes" * (setup.per_sample > 1)
        raise SalcheckError(
            f"{maps.name}: there are {len(maps)} maps, but {len(inputs)} samples{each}."
        )
    first = setup.indices[:1]
    try:
        checked_attributions(
            maps.read(first), setup.samples(0, 1).inputs, setup.runner.anatomy.channel_axis
        )
    except ValueError:
        shapes = " or ".join(map(str, dict.fromkeys([setup.map_shape, inputs.shape])))
        raise SalcheckError(
            f"{maps.name}: each map has shape {maps.shape}; expected {shapes}. Enlarge coarse maps"
            " to the input's size, and put the channels where the input has them."
        ) from None


def _given(batch: Batch, *, label: str, content: str) -> Tensor:
    """Maps that were made elsewhere."""
    return batch._samples.maps[label]
