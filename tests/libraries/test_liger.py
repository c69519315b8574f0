"""Liger's Triton kernels, which write by address and overwrite what they saved. A CPU runs them in the interpreter."""

import numpy as np
import pytest
import torch

from tests.libraries import checks
from tests.oracle import every_keep

LENGTH = 8


@pytest.fixture
def build(monkeypatch):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        interpret_floats(monkeypatch)
    liger = pytest.importorskip("liger_kernel.transformers")
    monkeypatch.setattr("transformers.models.llama.modeling_llama.apply_rotary_pos_emb", liger.liger_rotary_pos_emb)
    monkeypatch.setattr("transformers.models.llama.modeling_llama.LlamaMLP", liger.LigerSwiGLUMLP)
    return lambda: checks.llama(device, depth=3, width=16)


def interpret_floats(monkeypatch):
    """The interpreter hands a kernel Python's floats, where the compiler hands it scalars."""
    interpreter, language = pytest.importorskip("triton.runtime.interpreter"), pytest.importorskip("triton.language")
    convert = interpreter._implicit_cvt

    def converted(value):
        if type(value) is not float:
            return convert(value)
        return language.tensor(interpreter.TensorHandle(np.float32([value]), language.float32), language.float32)

    monkeypatch.setattr(interpreter, "_implicit_cvt", converted)


@every_keep
def test_keep(build, keep):
    checks.check_keep(build, keep, LENGTH // 2)  # the interpreter runs a kernel once for each token


def test_fit(build):
    checks.check_fit(build, LENGTH)
    checks.check_planning(build, LENGTH)
