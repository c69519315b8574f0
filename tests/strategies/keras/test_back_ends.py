"""Real Keras. Its back end is fixed at import, so each one runs `test_cases.py` in a process of its own."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("backend", ["torch", "tensorflow"])
def test_keras_cases(backend):
    if not all(map(importlib.util.find_spec, ("keras", backend))):
        pytest.skip(f"needs keras and {backend}")
    cases = Path(__file__).with_name("test_cases.py")
    # TensorFlow counts the CPU's memory only with that allocator.
    settings = {"KERAS_BACKEND": backend, "RUN_KERAS_CASES": "1", "TF_CPU_ALLOCATOR_USE_BFC": "true"}
    settings["TF_NUM_INTEROP_THREADS"] = "1"  # or a graph's order, and so its peak, depends on the machine's load
    settings["TF_ENABLE_ONEDNN_OPTS"] = "0"  # on by default for some CPUs, where a graph then saves less
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider", str(cases)],
        env={**os.environ, **settings, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
