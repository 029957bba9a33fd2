"""A second device, "sim", for machines without a GPU. Importing this changes the whole process.

Its values live on the CPU. As on CUDA, it refuses to mix devices and has a generator of its own.
As on Apple's GPUs, it has no float64.
"""

from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("sim")
aten, GENERATOR = torch.ops.aten, torch.Generator()
torch.sim.get_rng_state = lambda *_: GENERATOR.get_state()
torch.sim.set_rng_state = lambda state, *_: GENERATOR.set_state(state)
torch.sim.manual_seed = torch.sim.manual_seed_all = GENERATOR.manual_seed
torch.sim.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
INDEXING = {aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_}


class Sim(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda = True

    def __new__(cls, real):
        if real.dtype == torch.float64:
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        made = torch.Tensor._make_wrapper_subclass(
            cls, real.shape, real.stride(), real.storage_offset(), dtype=real.dtype, device="sim:0"
        )
        made.real_ = real
        return made

    def data_ptr(self):
        return self.real_.data_ptr()

    def untyped_storage(self):
        return self.real_.untyped_storage()

    def tolist(self):
        return self.real_.tolist()

    def numpy(self, force=False):
        if not force:
            raise TypeError("can't convert sim:0 device type tensor to numpy")
        return self.real_.numpy(force=True)

    def as_subclass(self, kind):
        return self.cpu().as_subclass(kind)

    def __repr__(self):
        return f"Sim({self.real_})"

    def __deepcopy__(self, memo):
        return self.detach().clone()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return run(func, *args, **(kwargs or {}))


def run(func, *args, **kwargs):
    if func.overloadpacket in COMPOSED:
        return COMPOSED[func.overloadpacket](*args, **kwargs)
    is_written = func._schema.is_mutable and args and isinstance(args[0], torch.Tensor)
    into_cpu = is_written and args[0].is_cpu
    refuse_mixed_devices(func, args, kwargs, into_cpu)
    to_cpu = kwargs.get("device") is not None and torch.device(kwargs["device"]).type == "cpu"
    if "device" in kwargs:
        kwargs = kwargs | {"device": torch.device("cpu")}
    known = {id(t.real_): t for t in tree_leaves((args, kwargs)) if isinstance(t, Sim)}
    args, kwargs = tree_map_only(Sim, lambda t: t.real_, (args, kwargs))
    with own_generator() if torch.Tag.nondeterministic_seeded in func.tags else nullcontext():
        out = func(*args, **kwargs)
    if to_cpu or into_cpu:
        return out
    if not func._schema.is_mutable:
        return tree_map_only(torch.Tensor, Sim, out)
    out = tree_map_only(torch.Tensor, lambda t: known[id(t)] if id(t) in known else Sim(t), out)
    if isinstance(out, Sim) and (out.shape, out.stride()) != (out.real_.shape, out.real_.stride()):
        with torch._C._DisableTorchDispatch():
            keys, real = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), out.real_
            aten.as_strided_.default.redispatch(
                keys, out, real.shape, real.stride(), real.storage_offset()
            )
    return out


def refuse_mixed_devices(func, args, kwargs, into_cpu):
    packet = func.overloadpacket
    if packet in INDEXING and isinstance(args[0], Sim):  # CUDA takes indices from the CPU.
        args = args[0], args[2:]
    tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
    copies = packet in (aten.copy_, aten._to_copy) or packet.__name__.endswith("_like")
    if not copies and (into_cpu or any(t.is_cpu and t.ndim for t in tensors)):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {func}")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"Expected a 'sim' device type for generator, in {func}")


@contextmanager
def own_generator():
    of_cpu = torch.get_rng_state()
    torch.set_rng_state(GENERATOR.get_state())
    try:
        yield
    finally:
        GENERATOR.set_state(torch.get_rng_state())
        torch.set_rng_state(of_cpu)


def lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    biases = 0 if input_bias is None else input_bias + hidden_bias
    i, f, g, o = (from_input + from_hidden + biases).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    cell = f * cell + i * g
    return o * cell.tanh(), cell, torch.cat([i, f, g, o], 1)


def lstm_cell_backward(at_hidden, at_cell, old, new, gates, has_bias):
    i, f, g, o = gates.chunk(4, 1)
    at_hidden, squashed = torch.zeros_like(new) if at_hidden is None else at_hidden, new.tanh()
    at_cell = at_hidden * o * (1 - squashed**2) + (0 if at_cell is None else at_cell)
    parts = g * i * (1 - i), old * f * (1 - f), i * (1 - g * g)
    at_gates = torch.cat(
        [*(at_cell * each for each in parts), at_hidden * squashed * o * (1 - o)], 1
    )
    return at_gates, at_cell * f, at_gates.sum(0) if has_bias else None


def pack(padded, lengths, batch_first):
    if not lengths.is_cpu:
        raise RuntimeError("'lengths' argument should be a 1D CPU int64 tensor")
    values, batch_sizes = aten._pack_padded_sequence(padded.real_, lengths, batch_first)
    return Sim(values), batch_sizes


def copy_from(source, target, non_blocking=False):
    getattr(target, "real_", target).copy_(getattr(source, "real_", source))
    return target


# These have no kernel for the CPU, or rules of their own.
COMPOSED = {
    aten._pack_padded_sequence: pack,
    aten._thnn_fused_lstm_cell: lstm_cell,
    aten._thnn_fused_lstm_cell_backward_impl: lstm_cell_backward,
    aten.convolution_overrideable: aten.convolution,
}
EVERY, ATEN = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
EVERY.fallback(run, "PrivateUse1")
ATEN.impl("_copy_from", copy_from, "PrivateUse1")
for factory in (
    *(aten.empty.memory_format, aten.empty_strided.default),
    *(aten.arange.default, aten.arange.start, aten.arange.start_step),
):
    ATEN.impl(factory, partial(run, factory), "PrivateUse1")
