import multiprocessing
import os
import pickle
import signal
import threading
import time
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import dask
import pandas as pd
import pytest
import torch
from distributed import Client, LocalCluster, get_worker

import salcheck
import zoo
from salcheck.data.samples import Samples
from salcheck.engine.carriers import carrier_for
from salcheck.engine.crew import Crew
from salcheck.engine.dispatch import Dispatcher
from salcheck.engine.executors import dask_cluster
from salcheck.engine.remote import Parcel, pack
from salcheck.engine.study import Study
from salcheck.model.runner import Runner

MODEL, INPUTS = zoo.cnn(), zoo.images(12)
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}
LOOPBACK["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
LOOPBACK |= {"threads_per_worker": 1, "silence_logs": 50}
LARGE_GRAPH = "distributed.admin.large-graph-warning-threshold"
RANKING = {"explainers": ["gradient"], "complete": True, "batch_size": 8, "progress": False}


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


def test_the_job_travels_about_once_a_worker_and_not_with_each_unit():
    class Counting(ThreadPoolExecutor):
        def submit(self, function, run, names, call, job, samples):
            sent.append(job is not None)
            return super().submit(function, run, names, call, job, samples)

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

    with (
        dask.config.set(
            {"distributed.worker.multiprocessing-method": quick_processes.get_start_method()}
        ),
        LocalCluster(n_workers=2, **LOOPBACK) as cluster,
        Client(cluster) as client,
        dask_cluster(cluster.scheduler_address) as executor,
    ):
        assert_same(run(executor=client.get_executor()), run())
        assert_same(run([fatal_once], executor=executor), run([fatal_once]))
    assert (tmp_path / "killed").exists()


@pytest.fixture
def client():
    """Of three workers in this process, which talk over loopback."""
    with (
        LocalCluster(n_workers=3, processes=False, protocol="tcp://", **LOOPBACK) as cluster,
        Client(cluster) as client,
    ):
        yield client


def test_a_cluster_is_sent_the_model_and_each_chunk_once_for_all_units_and_rounds(
    client, monkeypatch
):
    def record(method):
        def recorded(*arguments, **options):
            sent.extend(each for each in arguments if isinstance(each, bytes))
            return original(*arguments, **options)

        original = getattr(client, method)
        monkeypatch.setattr(client, method, recorded)

    def counted(cls, method):
        original = getattr(cls, method)
        monkeypatch.setattr(cls, method, lambda *a: counts.update([method]) or original(*a))

    sent, counts = [], Counter()
    model, inputs = zoo.seeded(zoo.mlp), zoo.images(24, (12,)) * 2 - 1
    model.ballast = os.urandom(200_000)
    expected = salcheck.rank(model, inputs, **RANKING)
    record("scatter"), record("submit")
    counted(Study, "compute"), counted(Runner, "__init__")
    with dask.config.set({LARGE_GRAPH: "100kB"}), warnings.catch_warnings():
        warnings.filterwarnings("error", "Sending large graph")
        result = salcheck.rank(model, inputs, **RANKING, executor=client.get_executor())

    # One runner is the caller's, and these workers share the other.
    assert counts["compute"] > 2 and counts["__init__"] == 2
    assert sum(model.ballast in each for each in sent) == 1
    chunks = [each for each in map(pickle.loads, sent) if isinstance(each, Samples)]
    assert [each.start for each in chunks] == [0, 8, 16]
    assert_same(result, expected)


def test_a_finished_run_leaves_nothing_on_the_cluster(client, monkeypatch):
    def scatter(*arguments, **options):
        keys.append((future := original(*arguments, **options)).key)
        return future

    original, keys, crews = client.scatter, [], []
    monkeypatch.setattr(client, "scatter", scatter)
    # A run's objects may outlive it, until Python collects their cycles.
    monkeypatch.setattr("salcheck.pipeline.Crew", lambda e: crews.append(Crew(e)) or crews[0])
    run(["gradient"], executor=client.get_executor())
    deadline = time.monotonic() + 30
    while set(keys) & client.who_has().keys():
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert keys


def test_tensors_come_back_without_shared_memory(quick_processes):
    """Each would hold a file open, and a few large models have more than a process may."""
    with ProcessPoolExecutor(1, quick_processes) as pool:
        ((_, tensor),) = Dispatcher(pool).map([[Parcel(pack(partial(torch.ones, 2)))]], int)
    assert tensor.tolist() == [1, 1] and not tensor.is_shared()


@pytest.mark.parametrize(("gpus", "expected"), [(1, [0, 0, 0]), (2, [0, 0, 1]), (4, [0, 1, 2])])
def test_the_workers_of_a_host_take_its_gpus_in_turn(client, monkeypatch, gpus, expected):
    taken = set()
    cuda = SimpleNamespace(is_available=lambda: True, device_count=lambda: gpus)
    cuda.set_device = lambda index: taken.add((get_worker().address, index))
    monkeypatch.setattr("salcheck.engine.executors.torch", SimpleNamespace(cuda=cuda))
    calls = [[Parcel(pack(int))]] * 9
    assert len(list(Dispatcher(client.get_executor()).map(calls, lambda: None))) == 9
    assert sorted(index for _, index in taken) == expected


def test_turns_count_by_host_and_visible_gpus_and_a_new_worker_takes_a_lost_ones():
    def turns():
        carrier.submit(carrier.places()[0], "run", [Parcel(b"")], set())
        return {address.removeprefix("tcp://"): turn for address, turn in submitted.pop().items()}

    visible = {"tcp://a:1": None, "tcp://a:2": None, "tcp://b:1": None}
    visible |= {"tcp://c:1": "0,1", "tcp://c:2": "1,0"}  # As dask-cuda starts them.
    client, submitted = SimpleNamespace(nthreads=lambda: visible, scatter=None), []
    client.run = lambda *_, workers, on_error: {each: visible[each] for each in workers}
    executor = SimpleNamespace(_client=client, _kwargs={})
    executor.submit = lambda function, turns, *_, **options: submitted.append(turns)
    carrier = carrier_for(executor)
    assert turns() == {"a:1": 0, "a:2": 1, "b:1": 0, "c:1": 0, "c:2": 0}
    visible["tcp://a:3"] = visible.pop("tcp://a:1")
    assert turns() == {"a:3": 0, "a:2": 1, "b:1": 0, "c:1": 0, "c:2": 0}


def test_a_forking_pool_is_refused_where_there_is_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool,
        pytest.raises(salcheck.SalcheckError, match=r'forks.*get_context\("spawn"\)'),
    ):
        run(executor=pool)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a forking pool is refused")
def test_a_forked_worker_does_not_wait_for_its_parents_threads():
    """On two threads it hangs, if the parent has used several before."""

    def on_one_thread(batch):
        assert os.getpid() == parent or torch.get_num_threads() == 1
        return batch.gradient()

    parent, fork = os.getpid(), multiprocessing.get_context("fork")
    with ProcessPoolExecutor(1, fork, torch.set_num_threads, (2,)) as pool:
        assert_same(run([on_one_thread], executor=pool), run([on_one_thread]))


def test_workers_get_the_samples_for_statistics_that_are_estimated_again():
    model = zoo.as_if_trained(zoo.seeded(lambda: zoo.conv_net(2, 1)))
    settings = {"randomizations": [{"name": "full", "statistics": "reestimate"}]}
    with ThreadPoolExecutor(1) as threads:
        assert_same(zoo.run(model, executor=threads, **settings), zoo.run(model, **settings))


def test_a_cluster_without_workers_says_so(monkeypatch):
    monkeypatch.setattr("salcheck.engine.dispatch.SECONDS_BETWEEN_HEAD_COUNTS", 0.01)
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
        def submit(self, function, run, names, call, *others):
            sizes.add(len({each.against for each in pickle.loads(call).args[-1]["comparisons"]}))
            return super().submit(function, run, names, call, *others)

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
