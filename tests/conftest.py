import gc
import multiprocessing
import os
from multiprocessing import forkserver

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# MONAI 1.6, a reference in two tests, still uses this decorator, which torch has dropped.
vars(torch.jit).setdefault("interface", lambda kind: kind)

# Tests run side by side, and threads that outnumber the cores only wait for each other.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded_torch():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="module")
def frozen_imports():
    """Each full collection of garbage would walk through every library that is loaded."""
    gc.freeze()


@pytest.fixture
def quick_processes():
    """New processes that are forked from one which has done the slow imports."""
    forkserver.set_forkserver_preload(["distributed", "pytest", "salcheck.api"])
    forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")


@pytest.fixture
def blank_report(monkeypatch):
    """For tests of saved values. The page takes a third of a small run's time."""
    monkeypatch.setattr("salcheck.results.folder.as_page", lambda result: b"")
