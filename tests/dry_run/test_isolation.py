"""A dry run leaves the process as it was, and none of its tensors can be mistaken for a real one."""

import copy
import functools
import random
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import ckptwrap
from tests.dry_run.test_estimate import estimate

ROWS, WIDTH = 40_000, 32  # a table of this size gets no values
TEACHER, TABLE, TABLE_ROWS, TABLES = None, None, 0, {}


def layers():
    return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(3)))


def with_step(function, rows=64):
    def build():
        model, x = layers(), torch.randn(rows, WIDTH)
        return model, lambda: function(model, x).sum()

    return build


def table(rows):
    return torch.arange(rows * WIDTH).view(rows, WIDTH).sin()


def in_a_global(rows):
    global TABLE, TABLE_ROWS
    if rows > TABLE_ROWS:
        TABLE, TABLE_ROWS = table(rows), rows
    return TABLE


def in_a_dict(rows):
    return TABLES[rows] if rows in TABLES else TABLES.setdefault(rows, table(rows))


class InAClass:
    kept = None

    def __call__(self, rows):
        if self.kept is None:
            InAClass.kept = table(rows)
        return self.kept


class InAnObject:
    def __call__(self, rows):
        if not hasattr(self, "kept"):
            self.kept = (table(rows),)
        return self.kept[0]


@pytest.mark.parametrize("cached", [None, in_a_global, in_a_dict, InAClass(), InAnObject()])
def test_a_cached_table_is_counted_and_then_forgotten(cached):
    cached = cached or functools.cache(table)  # made here, since the heap of earlier objects is frozen
    result = estimate(with_step(lambda model, x: model(x + cached(ROWS)), ROWS), gpu="H100")
    plain = estimate(with_step(lambda model, x: model(x + x), ROWS), gpu="H100")
    assert result.reserve_bytes - plain.reserve_bytes == pytest.approx(4 * ROWS * WIDTH, rel=0.1)
    assert "still holds" not in str(result) and torch.equal(cached(ROWS), table(ROWS))


def test_a_table_that_was_written_on_numpys_memory_is_forgotten():
    cached = functools.cache(lambda: torch.from_numpy(np.ones(WIDTH, np.float32)).mul_(2))
    estimate(with_step(lambda model, x: model(x + cached())), gpu="H100")
    assert cached().eq(2).all()


@pytest.mark.parametrize("fails", [False, True])
def test_a_tensor_that_cannot_be_taken_back_raises_when_it_is_used(fails):
    kept = threading.local()

    def function(model, x):
        kept.table = table(ROWS)
        return model(x) * (1 / (not fails))

    if fails:
        with pytest.raises(ZeroDivisionError):
            estimate(with_step(function), gpu="H100")
    else:
        assert "still holds" in str(estimate(with_step(function), gpu="H100"))
    assert kept.table.shape == (ROWS, WIDTH) and "without values" in repr(kept.table)
    for use in (lambda own: own + 1, lambda own: own.data, lambda own: torch.cat([own]), torch.Tensor.numpy):
        with pytest.raises(ckptwrap.CheckpointError, match="made in a dry run"):
            use(kept.table)


class Teacher(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout())
        self.register_buffer("centre", torch.ones(WIDTH))
        self.calls = 0


def assigned(y):
    TEACHER.centre, TEACHER.calls = 0.9 * TEACHER.centre + y.detach().mean(0), TEACHER.calls + 1


CHANGES = {
    "assigned": assigned,
    "in place": lambda y: TEACHER.centre.mul_(0.5),
    "in the graph": lambda y: TEACHER.centre.add_(y.mean(0)),
    "through data": lambda y: TEACHER[0].weight.data.mul_(0.9),
    "foreach": lambda y: torch._foreach_mul_([weight.data for weight in TEACHER.parameters()], 0.9),
    "data replaced": lambda y: setattr(TEACHER.centre, "data", y.detach().mean(0)),
    "resized": lambda y: TEACHER.centre.resize_(2 * WIDTH),
    "through NumPy": lambda y: TEACHER.centre.numpy().fill(3),
    "frozen": lambda y: TEACHER.eval().requires_grad_(False),
    "backward": lambda y: TEACHER(torch.ones(4, WIDTH)).sum().backward(),
}


def state_of(model):
    flags = [(weight.requires_grad, weight.grad) for weight in (*model.parameters(), *model.buffers())]
    return copy.deepcopy((model.state_dict(), flags, model.calls, [part.training for part in model.modules()]))


@pytest.mark.parametrize("change", CHANGES)
def test_a_real_teacher_in_a_global_is_left_as_it_was(change, monkeypatch):
    def function(model, x):
        CHANGES[change](y := model(x))
        return y - TEACHER(x).detach()

    monkeypatch.setitem(globals(), "TEACHER", Teacher())
    before = state_of(TEACHER)
    estimate(with_step(function), gpu="H100")
    assert_close(state_of(TEACHER), before, rtol=0, atol=0)


def test_a_real_teacher_may_be_sent_to_the_device_in_build():
    teacher = Teacher()

    def build():
        teacher.to("cuda").eval()
        return with_step(lambda model, x: model(x) - teacher(x).detach())()

    before = state_of(teacher)
    assert estimate(build, gpu="H100").fits
    assert_close(state_of(teacher), before, rtol=0, atol=0)


def adapted(model):
    model.requires_grad_(False)[0] = nn.Sequential(model[0], nn.Linear(WIDTH, WIDTH))
    model.calls = 1
    return model


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (nn.Module.eval, "must make a new model"),
        (adapted, "must make a new model"),
        (lambda model: model.eval().requires_grad_(False).half(), "before calling estimate"),
    ],
)
def test_a_real_model_that_is_refused_is_left_as_it_was(change, message):
    real = Teacher()
    before = state_of(real)
    with pytest.raises(ValueError, match=message):
        estimate(lambda: (change(real), lambda: real(torch.ones(4, WIDTH)).sum()), gpu="H100")
    assert_close(state_of(real), before, rtol=0, atol=0)


def test_a_real_model_that_build_freezes_and_no_step_runs_is_left_as_it_was():
    real = Teacher()

    def build():
        for weight in real.parameters():
            weight.requires_grad = False
        return with_step(nn.Module.__call__)()

    estimate(build, gpu="H100")
    assert all(weight.requires_grad for weight in real.parameters())


def test_a_real_lazy_module_is_refused_and_stays_lazy(monkeypatch):
    monkeypatch.setitem(globals(), "TEACHER", nn.LazyLinear(WIDTH))
    with pytest.raises(ValueError, match=r"made before|lazy"):
        estimate(with_step(lambda model, x: model(TEACHER(x))), gpu="H100")
    assert TEACHER.has_uninitialized_params() and TEACHER(torch.ones(4)).any()


def test_a_real_graph_can_still_run_backward():
    scale, weight = torch.full([WIDTH], 2.0), torch.ones(WIDTH, requires_grad=True)
    loss = (weight * scale).sum()
    estimate(with_step(lambda model, x: model(x * scale.add_(1))), gpu="H100")
    loss.backward()
    assert weight.grad.eq(2).all()


def test_a_real_batch_is_counted_by_the_part_that_is_read():
    data = types.SimpleNamespace(rows=torch.ones(4 * ROWS, WIDTH))
    real = estimate(with_step(lambda model, _: model(data.rows[:ROWS]), 1), gpu="H100")
    assert real.total_bytes == pytest.approx(
        estimate(with_step(nn.Module.__call__, ROWS), gpu="H100").total_bytes, abs=4096
    )


def test_what_another_thread_does_to_its_own_model_stays():
    other = Teacher()

    def build():
        (thread := threading.Thread(target=other.eval)).start()
        thread.join()
        return with_step(nn.Module.__call__)()

    estimate(build, gpu="H100")
    assert not other.training


def test_settings_and_seeds_that_build_changes_end_with_the_dry_run():
    def read():
        flags = torch.are_deterministic_algorithms_enabled(), torch.is_grad_enabled(), torch.get_default_dtype()
        return *flags, torch.zeros(1).device, random.getstate(), np.random.get_state()[1].tolist()

    def build():
        torch.set_default_device("cuda"), torch.set_default_dtype(torch.bfloat16), random.seed(1), np.random.seed(1)
        torch.use_deterministic_algorithms(True), torch.set_grad_enabled(False)
        return with_step(nn.Module.__call__)()

    before = read()
    assert estimate(build, gpu="H100").weights_bytes == 3 * 2 * WIDTH * (WIDTH + 1)
    assert read() == before


def test_a_view_that_autograd_no_longer_answers_for_may_be_alive():
    base = torch.ones(4, requires_grad=True) * 2
    first, _ = base.chunk(2)
    base.add_(1)
    assert estimate(with_step(nn.Module.__call__), gpu="H100").fits
    with pytest.raises(RuntimeError, match="multiple views"):
        assert first.is_leaf
