"""Retraining and fine-tuning give on workers what they give in one process."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from time import perf_counter
from types import SimpleNamespace

import pandas as pd
import pytest
import torch

import salcheck
import zoo
from salcheck.engine.progress import Progress
from salcheck.errors import BudgetSpent
from salcheck.pipeline import execute
from salcheck.training import finetuning, retraining

MODEL, INPUTS, LABELS = zoo.seeded(zoo.mlp), zoo.images(24, (12,)) * 2 - 1, torch.arange(24) // 8


@pytest.fixture
def workers():
    with ThreadPoolExecutor(2, "worker") as executor:
        yield executor


def threads_of(monkeypatch, owner, name):
    """Filled with the kind of thread that makes each call."""
    original, threads = getattr(owner, name), []

    def noted(*arguments):
        threads.append(threading.current_thread().name.partition("_")[0])
        return original(*arguments)

    monkeypatch.setattr(owner, name, noted)
    return threads


def run(training, randomizations=("labels",), **settings):
    return zoo.run(MODEL, INPUTS[:6], randomizations=randomizations, training=training, **settings)


def test_retrained_models_are_the_same_and_are_reused(workers, monkeypatch, tmp_path, blank_report):
    monkeypatch.setattr("salcheck.training.trainer.MEMORIZED", 0.5)
    arguments = salcheck.Training(INPUTS, LABELS, learning_rate=0.03), ["labels", "reseeded"]
    expected, threads = run(*arguments), threads_of(monkeypatch, retraining, "train")
    result = run(*arguments, executor=workers, out=tmp_path)
    models = [each for stage in expected.run["stages"] for each in stage["training"]]
    assert threads == ["worker"] * len(models) and len(models) > 4
    assert result.run["stages"] == expected.run["stages"]
    pd.testing.assert_frame_equal(result.pairs, expected.pairs)
    for executor in (None, workers):
        again = run(*arguments, executor=executor, out=tmp_path)
        assert again.run["reused"]["models"] == len(models) == len(threads)


def test_the_shortcut_tests_copies_are_the_same(workers, monkeypatch):
    settings = {"explainers": ["gradient"], "complete": True, "progress": False}
    expected = salcheck.rank(MODEL, INPUTS, **settings)
    threads = threads_of(monkeypatch, finetuning.Student, "step")
    result = salcheck.rank(MODEL, INPUTS, executor=workers, **settings)
    assert set(threads) == {"worker"}
    assert result.run["ranking"]["shortcuts"] == expected.run["ranking"]["shortcuts"] != []
    untimed = [each.scorecard.filter(regex="^(?!.*seconds)") for each in (result, expected)]
    pd.testing.assert_frame_equal(*untimed)


def step(model, inputs, labels, seed):
    torch.nn.functional.cross_entropy(model(inputs), labels).backward()
    torch.optim.SGD(model.parameters(), 1).step()


def with_a_lock(*arguments, lock=threading.Lock()):  # noqa: B008
    step(*arguments)


def with_a_signal_handler(*arguments):
    signal.signal(signal.SIGINT, signal.getsignal(signal.SIGINT))
    step(*arguments)


@pytest.mark.parametrize(
    ("fit", "reason"), [(with_a_lock, "cannot pickle"), (with_a_signal_handler, "main thread")]
)
def test_a_fit_that_works_only_in_the_calling_process_runs_there(workers, fit, reason):
    training = salcheck.Training(INPUTS, LABELS, fit=fit)
    with pytest.warns(UserWarning, match=f"trained in the calling process.*{reason}"):
        result = run(training, executor=workers)
    assert result.problems.empty
    pd.testing.assert_frame_equal(result.pairs, run(training).pairs)


def test_a_fit_that_fails_on_a_worker_costs_only_its_cells(workers):
    arguments = salcheck.Training(INPUTS, LABELS, fit=lambda *_: 1 / 0), ["labels", "full"]
    result = run(*arguments, executor=workers)
    assert list(result.problems["reason"]) == ["ZeroDivisionError: division by zero"]
    pd.testing.assert_frame_equal(result.summary, run(*arguments).summary)


@pytest.mark.parametrize(("kept_bytes", "thread"), [(1 << 20, "worker"), (0, "MainThread")])
def test_workers_never_read_a_dataset_themselves(workers, monkeypatch, kept_bytes, thread):
    class OnDisk:
        handle = threading.Lock()  # It cannot be sent.

        def __len__(self):
            return len(INPUTS)

        def __getitem__(self, index):
            return INPUTS[index]

    monkeypatch.setattr("salcheck.data.arrays.KEPT_BYTES", kept_bytes)
    threads = threads_of(monkeypatch, retraining, "train")
    run(salcheck.Training(OnDisk(), LABELS, epochs=1), executor=workers)
    assert threads == [thread] * 4


def test_the_bar_counts_the_models_that_are_back(workers, monkeypatch):
    shown = []
    monkeypatch.setattr(Progress, "describe", lambda self, what: shown.append(what))
    run(salcheck.Training(INPUTS, LABELS, epochs=1), executor=workers)
    assert list(dict.fromkeys(shown)) == [
        f"Training: {done} of 4 models are back from the workers" for done in range(4)
    ]


def test_the_deadline_stops_a_training_on_its_worker(workers, monkeypatch):
    def train(*arguments):
        clock[0] += 100
        arguments[-1](1)
        went_on.append(True)

    clock, went_on = [0], []
    for module in ("study", "crew"):
        time = SimpleNamespace(monotonic=lambda: clock[0], perf_counter=perf_counter)
        monkeypatch.setattr(f"salcheck.engine.{module}.time", time)
    monkeypatch.setattr(retraining, "train", train)
    monkeypatch.setattr("salcheck.api.execute", partial(execute, deadline=lambda: 50))
    with pytest.raises(BudgetSpent):
        run(salcheck.Training(INPUTS, LABELS, epochs=1), executor=workers)
    workers.shutdown()
    assert clock[0] and not went_on
