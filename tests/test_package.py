"""The package as a whole: what it imports, in which direction, and that it works once installed."""

import ast
import os
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ckptwrap

ROOT = Path(__file__).parents[1]
SOURCES = sorted((ROOT / "ckptwrap").rglob("*.py"))

# Each imports only from those before it.
LAYERS = [
    *(
        "errors",
        "_compat",
        "contexts",
        "patching",
        "blocks",
        "offload",
        "snapshot",
        "engine",
        "wrapper",
        "sandbox",
        "chunked",
    ),
    *("verification", "planning", "strategies", "nn", "plotting", "loading", "__init__", "__main__"),
]


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    for path in SOURCES:
        own = LAYERS.index(path.relative_to(ROOT / "ckptwrap").parts[0].removesuffix(".py"))
        for name in imports_of(path):
            if name.startswith("ckptwrap."):
                assert LAYERS.index(name.split(".")[1]) <= own, f"{path} imports {name}"


@pytest.mark.parametrize("name", ["trace", "footprint", "costs", "menu", "solver", "table", "tabulation", "forecast"])
def test_the_cost_model_works_on_plain_numbers(name):
    assert not [module for module in imports_of(ROOT / "ckptwrap" / "planning" / f"{name}.py") if "torch" in module]


def test_private_torch_names_stay_in_one_package():
    private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]|(?<!self)\._(version|base|modules|parameters|buffers)\b")
    assert {path.parent.name for path in SOURCES if private.search(path.read_text())} == {"_compat"}


def test_a_pickled_autofit_model_of_the_first_release_still_trains():
    model = pickle.loads(Path(__file__).with_name("autofit_v1.pickle").read_bytes())
    seen = []
    model[0][0].register_forward_hook(lambda *_: seen.append(ckptwrap.is_checkpointing()))
    torch.nn.functional.cross_entropy(model(torch.ones(2, 4)), torch.tensor([0, 1])).backward()
    assert seen == [True, True] and all(weight.grad is not None for weight in model.parameters())


USE = """
import pathlib, sys, torch, ckptwrap
optional = {"transformers", "peft", "accelerate", "keras", "tensorflow", "matplotlib", "fairscale"}
assert not optional & set(sys.modules)
assert pathlib.Path(ckptwrap.__file__).parent == pathlib.Path.cwd() / "site" / "ckptwrap"
from torch import nn
model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 8)) for _ in range(4)))
step = lambda: model(torch.ones(256, 8)).sum()
assert ckptwrap.fit(model, step, 0.7).blocks[0].wrapped and ckptwrap.verify(model, step)
"""


def test_a_wheel_works_outside_the_checkout_and_imports_nothing_optional(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "ckptwrap", source / "ckptwrap", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    install = ["install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", "site", source]
    subprocess.run([sys.executable, "-m", "pip", *install], cwd=tmp_path, check=True)
    assert (tmp_path / "site" / "ckptwrap" / "py.typed").exists() and (tmp_path / "site" / "bin" / "ckptwrap").exists()
    subprocess.run([sys.executable, "-c", USE], cwd=tmp_path, env={**os.environ, "PYTHONPATH": "site"}, check=True)
