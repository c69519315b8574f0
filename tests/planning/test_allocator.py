"""Expandable segments and the room for fragments, on a stand-in for CUDA's allocator and, where there is one, on it."""

import contextlib
import pickle
import platform
import subprocess
import sys
import types
import warnings
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
import torch
from torch.multiprocessing import reductions

import ckptwrap
from ckptwrap import Plan, _compat
from ckptwrap.planning import allocator
from tests.planning.models import Net, assert_exact, fit, step_for

CUDA, MIB = torch.device("cuda", 0), 2**20
ON, OFF, OTHERS = "expandable_segments:True", "expandable_segments:False", "max_split_size_mb:128"


class Allocator:
    """Like torch's, it leaves expandable segments as they are if new settings do not name them."""

    def __init__(self):
        self.settings, self.is_expandable, self.backend, self.refuses = "", False, "native", False

    def set(self, settings):
        self.settings = settings
        self.is_expandable = ON in settings or (self.is_expandable and OFF not in settings)

    def new_stream(self, _):
        if self.refuses and self.is_expandable:
            raise RuntimeError("CUDA driver error: operation not supported")


@pytest.fixture
def cuda(monkeypatch):
    """The planning code takes every model for one on CUDA."""
    own = Allocator()
    for name in allocator._VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(platform, "system", lambda: "Linux")
    monkeypatch.setattr(platform, "release", lambda: "6.8.0")
    monkeypatch.setattr(_compat, "allocator_settings", lambda: own.settings)
    monkeypatch.setattr(_compat.allocator, "allocator_settings", lambda: own.settings)
    monkeypatch.setattr(_compat.patches, "set_allocator_settings", own.set)
    module = types.SimpleNamespace(
        is_initialized=lambda: True,
        get_allocator_backend=lambda: own.backend,
        is_current_stream_capturing=lambda: False,
        Stream=own.new_stream,
        stream=contextlib.nullcontext,
        empty_cache=lambda: None,
    )
    stand_in = types.SimpleNamespace(cuda=module, version=types.SimpleNamespace(hip=None), device=torch.device)
    stand_in.empty = lambda *_, **__: None
    monkeypatch.setattr(allocator, "torch", stand_in)
    monkeypatch.setattr(allocator, "cuda_device_of", lambda _: CUDA)
    for name in ("switch_segments_on", "segments_on_trial", "notes_on"):
        real = getattr(allocator, name)
        monkeypatch.setattr(allocator, name, lambda *args, real=real: real(*args[:-1], CUDA))
    return own


OBSTACLES = {
    "Windows": lambda patch, _: patch.setattr(platform, "system", lambda: "Windows"),
    "WSL": lambda patch, _: patch.setattr(platform, "release", lambda: "5.15.153.1-microsoft-standard-WSL2"),
    "ROCm": lambda patch, _: patch.setattr(allocator.torch.version, "hip", "7.0"),
    "cudaMallocAsync": lambda _, cuda: setattr(cuda, "backend", "cudaMallocAsync"),
    "settings say": lambda _, cuda: cuda.set(f"{OTHERS},{OFF}"),
    OFF: lambda patch, _: patch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments : False"),
    "vllm": lambda patch, _: patch.setitem(sys.modules, "vllm", types.ModuleType("vllm")),
    "shares CUDA": lambda patch, _: patch.setattr(reductions, "shared_cache", {(b"\x01c\x00", 0): None}),
    "driver refused": lambda _, cuda: setattr(cuda, "refuses", True),
}


@pytest.mark.parametrize("settings", ["", OTHERS])
@pytest.mark.parametrize("way", ["fit", "autofit", "apply", "pickled"])
def test_they_are_switched_on_at_the_first_step_beside_the_users_settings(cuda, way, settings):
    cuda.set(settings)
    model, seen = Net(depth=2), []

    def step():
        seen.append(cuda.is_expandable)
        return step_for(model)()

    if way == "autofit":
        ckptwrap.autofit(model)
    else:
        plan = fit(model, step, 0.8)
        assert all(seen) and plan.expandable_segments
        model = plan.apply(Net(depth=2)) if way == "apply" else model
        model = pickle.loads(pickle.dumps(model)) if way == "pickled" else model
    with torch.no_grad():
        step()
    assert (cuda.settings, cuda.is_expandable) == (settings, False)
    step().backward()
    assert cuda.is_expandable and set(cuda.settings.split(",")) == {ON, settings} - {""}
    assert "allocator to expandable segments" in str(ckptwrap.status(model) if way == "autofit" else plan)


@pytest.mark.parametrize("cause", OBSTACLES)
def test_they_stay_off_where_they_are_not_safe_and_the_plan_says_why(cuda, cause, monkeypatch):
    OBSTACLES[cause](monkeypatch, cuda)
    settings, model = cuda.settings, Net(depth=2)
    plan = fit(model, step_for(model), 0.8)
    step_for(model)().backward()
    assert (cuda.settings, cuda.is_expandable) == (settings, False)
    assert not plan.expandable_segments and cause in str(plan)
    assert not allocator.segments_are_on(CUDA)


def test_the_users_own_choice_of_them_stands(cuda, monkeypatch):
    cuda.set(f"{OTHERS},{ON}")
    OBSTACLES["vllm"](monkeypatch, cuda)
    model = Net(depth=2)
    assert fit(model, step_for(model), 0.8).expandable_segments
    assert (cuda.settings, cuda.is_expandable) == (f"{OTHERS},{ON}", True)


@pytest.mark.parametrize("share", [0.8, 1.0])
@pytest.mark.parametrize("comes_later", [False, True])
def test_a_saved_plan_that_counted_on_them_says_so_once(cuda, comes_later, share, monkeypatch, tmp_path):
    model = Net(depth=2)
    fit(model, step_for(model), share).save(tmp_path / "plan.json")
    plan, model = Plan.load(tmp_path / "plan.json"), Net(depth=2)
    assert plan.expandable_segments
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if comes_later:  # as when a trainer is built
            plan.apply(model)
        OBSTACLES["vllm"](monkeypatch, cuda)
        if not comes_later:
            plan.apply(model)
        assert len(caught) == (not comes_later)
        for _ in range(2):
            step_for(model)().backward()
    (warning,) = caught
    assert "counts on expandable segments" in str(warning.message) and "vllm" in str(warning.message)
    assert not cuda.is_expandable


def test_an_older_plan_gets_them_too(cuda):
    model = Plan.load(Path(__file__).with_name("plan_v1.json")).apply(Net())
    assert_exact(model)
    assert cuda.is_expandable


def test_a_step_that_is_compiled_whole_switches_them_on(cuda):
    model, tokens = Net(depth=2), torch.zeros(2, 8, dtype=torch.long)
    fit(model, step_for(model), 0.8)
    torch.compile(lambda: model(tokens).sum(), backend="eager", fullgraph=True)().backward()
    assert cuda.is_expandable


@pytest.mark.parametrize(
    ("settings", "can"), [("", True), (OTHERS, True), (OFF, False), ("backend:cudaMallocAsync", False)]
)
def test_without_a_gpu_the_environment_decides(cuda, settings, can, monkeypatch):
    monkeypatch.setattr(allocator.torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", settings)
    assert allocator.can_count_on_segments() == can


def test_the_room_covers_what_was_measured_on_a_card_of_24_gb():
    card, held = 24_052 * MIB, 6_350 * MIB
    on, off = (allocator.headroom(is_gpu=True, is_expandable=each) for each in (True, False))
    assert held + off.usable_bytes(card - held, held) < 19_430 * MIB  # where fixed segments ran out
    assert held + on.usable_bytes(card - held, held) > 21_791 * MIB  # which expandable ones held
    for headroom in (on, off):
        for held in (0, card // 2, card * 9 // 10):
            peak = headroom.usable_bytes(card - held, held)
            assert 1.05 * (held + peak) <= card + 1
            assert headroom.needed_bytes(peak, held) <= card - held < headroom.needed_bytes(peak + 2, held)


def test_shared_host_memory_is_no_obstacle(monkeypatch):
    tensors = []
    for strategy in torch.multiprocessing.get_all_sharing_strategies():
        monkeypatch.setattr(torch.multiprocessing, "_sharing_strategy", strategy)
        tensors.append(pickle.loads(ForkingPickler.dumps(torch.ones(3))))
    assert reductions.shared_cache and not _compat.shares_cuda_memory()


IN_A_NEW_PROCESS = """
import sys, torch
from ckptwrap import _compat
if sys.argv[1] == "cpu":
    _compat.patches.set_allocator_settings("expandable_segments:True,max_split_size_mb:128")
else:
    import ckptwrap
    _compat.patches.set_allocator_settings("max_split_size_mb:128")
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(4))).cuda()
    step = lambda: model(torch.ones(8192, 1024, device="cuda")).sum()
    assert ckptwrap.fit(model, step, progress=False).expandable_segments
    assert _compat.allocator_settings() == "max_split_size_mb:128"
    step().backward()
    assert any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
print(_compat.allocator_settings())
"""


def test_torchs_own_settings_are_written_and_read(device):
    if device.type == "cpu" and not hasattr(torch._C, "_accelerator_getAllocatorSettings"):
        pytest.skip("torch 2.11 gives them only in a snapshot of CUDA's allocator")
    command = [sys.executable, "-c", IN_A_NEW_PROCESS, device.type]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.stdout.strip() == f"{ON},{OTHERS}", done.stderr
