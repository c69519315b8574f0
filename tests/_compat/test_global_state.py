"""Nothing is left in torch after the last model is unwrapped, and only `patches.py` puts anything there."""

import ast
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests._compat import global_state

ROOT = Path(__file__).parents[2]
PATCHES = ROOT / "ckptwrap" / "_compat" / "patches.py"


@pytest.fixture(scope="module")
def changes():
    """For each entry point, what was changed while it was in use and what was left afterwards."""
    command, environment = [sys.executable, global_state.__file__], {**os.environ, "PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_no_entry_point_leaves_anything_behind(changes):
    """One test, so that parallel workers do not each start the process."""
    assert changes.pop("import")[1] == ["torch._weights_only_unpickler: _marked_safe_globals_set"]
    assert {name: left for name, (_, left) in changes.items() if left} == {}
    seen = {name: during for name, (during, _) in changes.items()}
    assert all(seen[name] for name in global_state.ENTRY_POINTS)
    assert "torch.optim.optimizer: _global_optimizer_post_hooks" in seen["copies"]
    assert "process: threads" in seen["disk"]
    assert "kernels for CustomRNGKeyId: aten::mm" in seen["estimate"]
    assert "torch.amp.autocast_mode.autocast: __init__" in seen["estimate for a GPU"]
    assert "kernels for PythonTLSSnapshot: aten::set_.source_Tensor_storage_offset" in seen["inexact autofit"]


REGISTRATIONS = ("register_optimizer_step_", "register_module_", "register_pytree_node", "add_safe_globals", "py_impl")
REGISTRATIONS += ("Library", "custom_op", "register_fake", "addFilter", "setAllocatorSettings", "mock")


def root_of(node):
    """The name at the start of `a.b[c].d`, or "private" for `private(...).d`."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        is_vars = isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("vars", "getattr")
        node = node.args[0] if is_vars else node.func if isinstance(node, ast.Call) else node.value
    return getattr(node, "id", None)


def names_from_other_libraries(tree):
    names = {"private"}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            for alias in node.names:
                if not (getattr(node, "module", None) or alias.name).startswith(("ckptwrap", "os", "warnings")):
                    names.add(alias.asname or alias.name.partition(".")[0])
    for node in ast.walk(tree):  # such as `config = torch._dynamo.config`
        is_alias = isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(node.value, ast.Attribute)
        if is_alias and root_of(node.value) in names and "(" not in ast.unparse(node.value):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            names |= {target.id for target in targets if isinstance(target, ast.Name)}
    return names


def global_changes(source):
    """The lines that assign to another library's attribute, or that register a global hook or kernel."""
    tree = ast.parse(source)
    foreign = names_from_other_libraries(tree)
    for node in ast.walk(tree):
        name = getattr(node, "attr", None) or getattr(node, "id", None) or getattr(node, "name", None) or ""
        is_assigned = isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load)
        is_registration = isinstance(node, ast.Attribute | ast.Name | ast.alias) and name.startswith(REGISTRATIONS)
        if is_registration or (is_assigned and root_of(node) in foreign):
            yield node.lineno
        elif isinstance(node, ast.Call):
            arguments = [node.func, *node.args]
            for function, owner in itertools.pairwise(arguments):  # also as in `partial(setattr, torch, ...)`
                if getattr(function, "id", "") in ("setattr", "delattr") and root_of(owner) in foreign:
                    yield node.lineno


@pytest.mark.parametrize(
    "source",
    [
        "import torch\ntorch.Tensor.numpy = None",
        "import torch\nconfig = torch._dynamo.config\nconfig.verbose = True",
        "from torch.nn.utils import parametrize\ndel parametrize._maybe_set",
        "setattr(private('torch:autocast'), '__init__', None)",
        "import torch\nlibrary = torch.library.Library('aten', 'IMPL')",
        "from torch.optim.optimizer import register_optimizer_step_pre_hook as register",
        "from unittest import mock",
    ],
)
def test_the_search_finds_each_kind_of_change(source):
    assert list(global_changes(source)) == [source.count("\n") + 1]


def test_only_one_file_changes_global_state():
    sources = [path for path in (ROOT / "ckptwrap").rglob("*.py") if path != PATCHES]
    assert [f"{path}:{line}" for path in sources for line in global_changes(path.read_text())] == []
    assert list(global_changes(PATCHES.read_text()))
