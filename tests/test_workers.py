import os
import pickle
import signal
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import dask
import pandas as pd
import pytest
import torch
from distributed import Client, LocalCluster

import salcheck
import zoo
from salcheck.engine.executors import dask_cluster

MODEL, INPUTS = zoo.cnn(), zoo.images(12)


def noisy(batch):
    return batch.gradient() * torch.randn_like(batch.inputs)


def run(explainers=(noisy, "gradcam", {"name": "expected_gradients", "samples": 2}), **settings):
    return zoo.run(
        MODEL, INPUTS, explainers=explainers, controls=["sobel"], batch_size=3, **settings
    )


def assert_same(result, expected):
    for name in ("summary", "pairs", "agreement"):
        pd.testing.assert_frame_equal(getattr(result, name), getattr(expected, name), atol=1e-6)


def test_threads_cannot_mix_up_the_seeded_generators():
    before = torch.get_rng_state()
    with ThreadPoolExecutor(4) as threads:
        assert_same(run(executor=threads), run())
        assert torch.get_rng_state().equal(before)
        alone = run([noisy])
        for result in threads.map(lambda _: run([noisy]), range(3)):
            assert_same(result, alone)


def test_the_job_travels_about_once_a_worker_and_units_travel_alone():
    class Counting(ThreadPoolExecutor):
        def submit(self, function, name, unit, job):
            sent.append(job is not None)
            return super().submit(function, name, unit, job)

    sent = []
    with Counting(1) as executor:
        run(executor=executor)
    assert sum(sent) == 1 < len(sent)


def test_a_plugin_that_fails_on_a_worker_costs_only_its_cells():
    def late(batch):
        return batch.inputs if len(batch) < 3 else 1 / 0

    with ThreadPoolExecutor(2) as threads:
        result = run([late, noisy], executor=threads)
    assert list(result.problems["plugin"]) == ["late"]
    assert_same(result, run([noisy]))


def test_a_plugin_that_cannot_be_sent_is_named_as_the_cause():
    lock = threading.Lock()
    with (
        ThreadPoolExecutor(1) as threads,
        pytest.raises(salcheck.SalcheckError, match="cannot be sent"),
    ):
        run([lambda batch: lock and batch.inputs], executor=threads)


def test_a_dask_cluster_gives_the_same_values_even_when_a_worker_is_killed(
    tmp_path, quick_processes
):
    parent, marker = os.getpid(), str(tmp_path / "killed")

    def fatal_once(batch):
        if os.getpid() != parent and batch.inputs[0].equal(INPUTS[6]):
            try:
                os.close(os.open(marker, os.O_CREAT | os.O_EXCL))
                os.kill(os.getpid(), signal.SIGKILL)
            except FileExistsError:
                pass
        return noisy(batch)

    loopback = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}
    loopback["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        dask.config.set(
            {"distributed.worker.multiprocessing-method": quick_processes.get_start_method()}
        ),
        LocalCluster(n_workers=2, threads_per_worker=1, silence_logs=50, **loopback) as cluster,
        Client(cluster) as client,
        dask_cluster(cluster.scheduler_address) as executor,
    ):
        assert_same(run(executor=client.get_executor()), run())
        assert_same(run([fatal_once], executor=executor), run([fatal_once]))
    assert (tmp_path / "killed").exists()


def test_a_cluster_without_workers_says_so(monkeypatch):
    monkeypatch.setattr("salcheck.engine.remote.SECONDS_BETWEEN_HEAD_COUNTS", 0.01)
    quiet = {"dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with (
        LocalCluster(n_workers=0, host="127.0.0.1", silence_logs=50, **quiet) as cluster,
        dask_cluster(cluster.scheduler_address) as executor,
        warnings.catch_warnings(),
        pytest.raises(UserWarning, match="no workers"),
    ):
        warnings.filterwarnings("error", "The cluster")
        run(executor=executor)


def test_a_slow_explainers_units_hold_one_variant(monkeypatch):
    class Counting(ThreadPoolExecutor):
        def submit(self, function, name, unit, job):
            sizes.add(len({each.against for each in pickle.loads(unit).comparisons}))
            return super().submit(function, name, unit, job)

    monkeypatch.setattr("salcheck.engine.schedule.LONGEST_UNIT_SECONDS", 0)
    sizes = set()
    with Counting(1) as executor:
        assert_same(run([noisy], executor=executor), run([noisy]))
    assert sizes == {1}


def test_a_plugin_may_use_names_that_are_also_special_submodules_of_torch():
    def one_hot(batch):
        assert torch.backends.cudnn.enabled
        chosen = torch.eye(batch.classes)[batch.targets]
        inputs = batch.inputs.requires_grad_()
        return torch.autograd.grad(batch.forward(inputs), inputs, chosen)[0]

    with ThreadPoolExecutor(1) as threads:
        assert_same(
            run([one_hot], executor=threads), run([{"name": "gradient", "label": "one_hot"}])
        )
