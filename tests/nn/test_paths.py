"""A fairscale user changes only the package name."""

import importlib

import pytest

import ckptwrap

ACTIVATIONS = "ckptwrap.nn.checkpoint.checkpoint_activations"


@pytest.mark.parametrize("path", ["ckptwrap.nn", "ckptwrap.nn.checkpoint", ACTIVATIONS])
def test_the_wrapper_imports_from(path):
    assert importlib.import_module(path).checkpoint_wrapper is ckptwrap.checkpoint_wrapper


@pytest.mark.parametrize(
    "name", ["disable_checkpointing", "enable_checkpointing", "is_checkpointing", "is_recomputing"]
)
def test_the_contexts_come_with_it(name):
    assert getattr(importlib.import_module(ACTIVATIONS), name) is getattr(ckptwrap, name)


def test_the_old_path_warns():
    with pytest.warns(DeprecationWarning, match="ckptwrap.nn.misc"):
        from ckptwrap.nn.misc import checkpoint_wrapper
    assert checkpoint_wrapper is ckptwrap.checkpoint_wrapper
