"""Running out of memory costs time, and nothing else."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import salcheck
import zoo
from salcheck.model.rows import best_rows

MESSAGES = [
    "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    "CUDA error: out of memory",
    "MPS backend out of memory (MPS allocated: 17.5 GB, other allocations: 0.4 GB)",
    "Invalid buffer size: 18.75 GB",
    "[enforce fail at alloc_cpu.cpp:114] data. DefaultCPUAllocator: not enough memory: you tried",
    "DefaultCPUAllocator: can't allocate memory: you tried to allocate 4000000000000 bytes",
]


def with_room_for(rows):
    def body(m, x):
        if len(x) > rows:
            raise torch.OutOfMemoryError
        return m.net(x)

    return zoo.Custom(body, net=zoo.cnn())


def test_the_chunk_is_halved_and_noise_stays_unchanged():
    calls = []

    def hungry_noise(batch):
        calls.append(len(batch))
        if len(batch) > 2 and len(calls) > 6:
            raise torch.OutOfMemoryError
        return torch.randn_like(batch.inputs)

    inputs, settings = zoo.images(10), {"repeats": 8, "batch_size": 10}
    result = zoo.run(inputs=inputs, explainers=[hungry_noise, "gradient"], **settings)
    assert [size for size in dict.fromkeys(calls[1:]) if size > 1] == [10, 5, 2]
    assert result.problems.empty
    assert set(result.summary.query("explainer == 'hungry_noise'")["verdict"]) == {"unchanged"}
    found = result.pairs.query("explainer == 'gradient'")["value"]
    np.testing.assert_allclose(found, zoo.run(inputs=inputs, **settings).pairs["value"], atol=1e-4)


@pytest.mark.parametrize("message", MESSAGES)
def test_one_error_in_any_wording_costs_one_halving(message):
    errors = [RuntimeError(message)]

    def once(batch):
        if errors:
            raise errors.pop()
        return batch.gradient()

    result = zoo.run(inputs=zoo.images(2), explainers=[once], repeats=1, batch_size=4096)
    assert result.problems.empty
    assert result.run["execution"]["rows"] == 2048


def test_a_plugin_that_never_fits_fails_and_leaves_the_others_their_batch():
    def greedy(batch):
        raise torch.OutOfMemoryError("CUDA out of memory")

    result = zoo.run(explainers=[greedy, "gradient"], batch_size=64)
    assert result.problems[["plugin", "status"]].to_numpy().tolist() == [["greedy", "failed"]]
    assert result.run["execution"]["rows"] == 64
    zoo.assert_same_pairs(result, zoo.run())


@pytest.mark.filterwarnings("ignore:The model's accuracy")
@pytest.mark.parametrize("given", [{}, {"labels": [0, 1, 2] * 7}, {"top_classes": 2}])
def test_the_first_predictions_are_halved_too(given, tmp_path, blank_report):
    settings = {"inputs": zoo.images(21), "metrics": ["pearson"], "repeats": 1, **given}
    found = zoo.run(with_room_for(8), out=tmp_path, **settings)
    expected = zoo.run(with_room_for(99), **settings)
    assert found.problems.empty
    np.testing.assert_allclose(found.pairs["value"], expected.pairs["value"], atol=1e-4)


def test_explain_and_evaluate_halve_their_batches():
    inputs, targets = zoo.images(21), [0, 1, 2] * 7
    maps = salcheck.explain("gradient", with_room_for(8), inputs, targets)
    zoo.assert_same_maps(maps, zoo.gradient_of(zoo.cnn(), inputs, targets))
    found, expected = (
        salcheck.evaluate("deletion", maps, model, inputs, targets)
        for model in (with_room_for(32), zoo.cnn())
    )
    torch.testing.assert_close(found, expected)


def test_on_cuda_a_pass_takes_an_eighth_of_the_memory_that_is_free(monkeypatch):
    class Inputs(list):
        device = torch.device("cuda")

    megabyte_a_row = SimpleNamespace(outputs=[torch.empty(2, 1 << 18)])
    trace = SimpleNamespace(inputs=Inputs([0, 1]), ops=[megabyte_a_row], varies=lambda _: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (768 << 20, 80 << 30))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 512 << 20)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 256 << 20)
    assert best_rows(trace, {}) == (768 + 256) // 8
