"""Runs the tests that need a GPU on the stand-in, which needs a process of its own."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from torch.utils import backend_registration


@pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch has no devices written in Python",
)
@pytest.mark.parametrize("name", ["test_gpu_plugins.py", "test_gpu_models.py"])
def test_they_pass(name):
    here = Path(__file__).parent
    program = f"import standin, pytest; raise SystemExit(pytest.main(['-q', {name!r}]))"
    done = subprocess.run([sys.executable, "-c", program], cwd=here, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
    assert re.search(r"\d+ passed", done.stdout)
