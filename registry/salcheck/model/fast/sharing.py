"""Which blocks may be replayed: those that are functions of their arguments and weights."""

from collections.abc import Iterator

from torch import Tensor

from salcheck.model.layers import Blocks
from salcheck.model.trace import Call, Trace, memory_of


def shareable(
    trace: Trace, blocks: Blocks, omitted: set[int]
) -> Iterator[tuple[str, set[str], bool]]:
    """Each block's name, the tensors that it reads, and whether the model edits its output.

    The tuned copy leaves out the `omitted` operations.
    """
    ran = [name for name in blocks.names if name in trace.calls]
    # The last block always runs: the logits may have to be caught inside it.
    last = max(ran, key=lambda name: trace.calls[name][-1].stop, default=None)
    for name in ran:
        calls, ops = trace.calls[name], trace.ops_of(name)
        if name == last or ops <= omitted:
            continue
        edited = any(_editors(trace, c.outputs, omitted, c.stop) - omitted for c in calls)
        own_edits = (_editors(trace, c.inputs, omitted, c.start) & ops for c in calls)
        if not any(own_edits) and not _keeps_activations(trace, name):
            reads = [_tensors_read(trace, call) for call in calls]
            if None not in reads:
                yield name, set[str]().union(*filter(None, reads)), edited


def _tensors_read(trace: Trace, call: Call) -> set[str] | None:
    """The model's tensors that a call reads. None if it is not a function of its arguments."""
    ops = trace.ops[call.start : call.stop]
    arguments, results = set(map(id, call.inputs)), set(map(id, call.outputs))
    made = {id(tensor) for op in ops for tensor in op.outputs} - arguments - trace.names.keys()
    earlier = {id(tensor) for op in trace.ops[: call.start] for tensor in op.outputs}
    read = {id(tensor): tensor for op in ops for tensor in op.inputs}
    takes_aside = any(
        key in earlier or trace.varies(read[key])
        for key in read.keys() - arguments - made - trace.names.keys()
    )
    leaves_aside = any(trace.uses.get(key, [-1])[-1] >= call.stop for key in made - results)
    aliases = not set(map(memory_of, call.inputs)).isdisjoint(map(memory_of, call.outputs))
    if takes_aside or leaves_aside or aliases or not call.outputs:
        return None
    return {trace.names[key] for key in read if key in trace.names}


def _editors(trace: Trace, tensors: list[Tensor], omitted: set[int], since: int) -> set[int]:
    """The operations that write to these tensors. An omitted one hands its input on."""
    memory, editors = set(map(memory_of, tensors)), set()
    for index in trace.touching(tensors):
        op = trace.ops[index]
        if index >= since and not memory.isdisjoint(map(memory_of, op.edits)):
            editors.add(index)
        elif index >= since and index in omitted:
            editors |= _editors(trace, op.outputs, omitted, index + 1)
    return editors


def _keeps_activations(trace: Trace, block: str) -> bool:
    """A branch that the probe did not take might read what a block stored on itself."""
    return any(
        isinstance(value, Tensor) and trace.varies(value)
        for module in trace.modules[block].modules()
        for value in vars(module).values()
    )
