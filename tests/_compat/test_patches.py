"""A patch is in force exactly while something holds it, whatever else happens to torch meanwhile."""

import contextlib
import copy
import gc
import logging
import os
import threading

import pytest
import torch
from torch import nn
from torch.optim import optimizer as optimizers

import ckptwrap
from ckptwrap import _compat
from ckptwrap._compat import holding
from tests.planning.test_allocator import OFF, ON, OTHERS, cuda  # noqa: F401


def counting_patch():
    log = []

    def apply(change):
        log.append("made")
        change.callback(log.append, "undone")

    return _compat.Patch(apply), log


def test_a_patch_lasts_from_its_first_hold_to_its_last():
    patch, log = counting_patch()
    first, second = patch.hold(), patch.hold()
    first.release()
    first.release()
    assert log == ["made"]
    del second
    assert log == ["made", "undone"]


def test_a_patch_that_fails_half_way_is_undone():
    log = []

    def apply(change):
        change.callback(log.append, "undone")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        (patch := _compat.Patch(apply)).hold()
    assert log == ["undone"] and patch.change is None


def test_holds_on_several_threads():
    patch, log = counting_patch()
    missed = []

    def work():
        for _ in range(2000):
            with patch.hold():
                missed.extend(log[-1:] if log[-1] != "made" else [])

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not missed and log == ["made", "undone"] * (len(log) // 2)


def own_copy(patch):
    """A patch that no step of another test holds."""
    gc.collect()
    return _compat.Patch(patch._apply)


def test_a_function_that_another_library_wraps_after_us_stays_theirs():
    heard, calls, patch = [], [], own_copy(_compat.allocations_shown)
    with patch.hold(lambda *_: heard.append("first")):
        ours = torch.UntypedStorage.resize_
        torch.UntypedStorage.resize_ = theirs = lambda *args: calls.append(1) or ours(*args)
    try:
        assert torch.UntypedStorage.resize_ is theirs
        with patch.hold(lambda *_: heard.append("second")):
            assert torch.UntypedStorage(4).resize_(8).nbytes() == 8
        assert torch.UntypedStorage.resize_ is theirs and torch.UntypedStorage(4).resize_(8).nbytes() == 8
        assert heard == ["second"] and len(calls) == 2
    finally:
        del torch.UntypedStorage.resize_


def test_an_engine_that_another_library_wraps_after_us_stays_theirs():
    class Theirs:
        def run_backward(self, *args, **kwargs):
            heard.append("theirs")
            return ours.run_backward(*args, **kwargs)

    def listener(_roots, _retains_graph, run):
        heard.append("ours")
        return run()

    heard, variable, patch = [], torch.autograd.Variable, own_copy(_compat.surrounded_backward)
    plain, x = variable._execution_engine, torch.ones((), requires_grad=True)
    try:
        with patch.hold(listener):
            ours, variable._execution_engine = variable._execution_engine, Theirs()
        x.sin().backward()
        with patch.hold(listener):
            x.cos().backward()
        assert heard == ["theirs", "ours", "theirs"] and type(variable._execution_engine) is Theirs
    finally:
        variable._execution_engine = plain


def test_a_hook_that_is_released_during_a_step_does_not_break_it(no_gc):
    patch, calls = _compat.after_optimizer_steps(lambda _: holds.clear()), []
    before, holds = len(optimizers._global_optimizer_post_hooks), [patch.hold()]
    with optimizers.register_optimizer_step_post_hook(lambda *_: calls.append(1)):
        torch.optim.SGD([nn.Parameter(torch.ones(1))]).step()
    patch.hold().release()
    assert calls == [1] and len(optimizers._global_optimizer_post_hooks) == before


@pytest.fixture
def alone(monkeypatch):
    """As if no other test had left a model wrapped. Gives a function that says whether anything is in use."""
    gc.collect()
    monkeypatch.setattr(holding, "_use", type(None))
    return lambda: holding._use() is not None


def network():
    blocks = (nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Dropout(0.2), nn.Linear(32, 8)) for _ in range(3))
    return nn.Sequential(*blocks)


def test_the_last_of_several_models_ends_the_use(alone, no_gc):
    models = [ckptwrap.apply_checkpointing(network()) for _ in range(2)]
    models.append(copy.copy(models[0][0]))
    for model in models:
        assert alone()
        ckptwrap.remove_checkpointing(model)
    assert not alone()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_that_drops_the_last_model_undoes_nothing(alone):
    patch, log = counting_patch()
    use = _compat.in_use(patch)
    pid = os.fork()
    del use
    if pid == 0:
        os._exit(log != ["made"])
    assert os.waitpid(pid, 0)[1] == 0 and log == ["made", "undone"]


WAYS = {
    "replayed": ckptwrap.apply_checkpointing,
    "recorded": lambda model: ckptwrap.apply_checkpointing(model, keep="matmul"),
    "offloaded": lambda model: ckptwrap.apply_checkpointing(model, offload="disk"),
    "autofit": lambda model: ckptwrap.autofit(model, "3MiB"),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_backward_that_is_pending_at_the_unwrapping_is_exact(alone, no_gc, way):
    plain, x = network(), torch.randn(4096, 8)
    model, losses = WAYS[way](copy.deepcopy(plain)), []
    for each in (plain, model):
        torch.manual_seed(0)
        losses.append(each(x).square().sum())
    ckptwrap.remove_checkpointing(model)
    assert alone()
    torch.autograd.backward(losses)
    assert not alone()
    assert all(torch.equal(ours.grad, theirs.grad) for ours, theirs in zip(model.parameters(), plain.parameters()))


@pytest.mark.parametrize("keep", [None, "attention"])
@pytest.mark.filterwarnings("ignore:`keep` has no effect")
def test_a_fused_step_between_the_unwrapping_and_backward_is_noticed(alone, keep):
    model = ckptwrap.apply_checkpointing(network(), keep=keep)
    model(torch.randn(4, 8)).sum().backward()
    loss = model(torch.randn(4, 8)).sum()
    ckptwrap.remove_checkpointing(model)
    torch.optim.SGD(model.parameters(), fused=True).step()  # it leaves the weights' versions as they are
    with pytest.raises(ckptwrap.CheckpointError, match="parameter"):
        loss.backward()


def test_lazy_logits_outlive_their_model(alone):
    plain, x = nn.Sequential(network(), nn.Linear(8, 2048)), torch.randn(256, 8)
    model = copy.deepcopy(plain.eval())
    ckptwrap.wrapper.wrap(model[1], ckptwrap.chunked.ChunkedHead())
    logits, target = model(x), torch.empty(0)
    ckptwrap.remove_checkpointing(model)
    assert ckptwrap.chunked.is_lazy(logits)
    target.data = logits
    torch.testing.assert_close(target, plain(x).detach())
    del logits
    assert not alone()


@pytest.mark.parametrize(("backend", "fails"), [("eager", False), ("aot_eager", False), ("eager", True)])
def test_the_compiler_says_nothing_and_is_left_as_it_was(backend, fails, monkeypatch):
    def forward(x):
        y = ckptwrap.checkpoint(torch.sin, x)
        if fails:
            torch._dynamo.graph_break()
        return y

    logger, logged = logging.getLogger("torch._higher_order_ops.wrap"), []
    monkeypatch.setattr(logger, "callHandlers", logged.append)
    torch._logging._internal.warning_once.cache_clear()
    torch.compiler.reset()
    before = torch._dynamo.config.get_config_copy(), len(logger.filters)
    with pytest.raises(torch._dynamo.exc.Unsupported) if fails else contextlib.nullcontext():
        torch.compile(forward, backend=backend, fullgraph=True)(torch.ones(3, requires_grad=True)).sum().backward()
    assert not logged and (torch._dynamo.config.get_config_copy(), len(logger.filters)) == before


@pytest.mark.parametrize(
    ("later", "expected"),
    [(None, (OTHERS, False)), ("roundup_power2_divisions:4", ("roundup_power2_divisions:4", False)), (ON, (ON, True))],
)
def test_expandable_segments_go_with_the_last_model_unless_the_user_has_chosen(alone, cuda, later, expected):  # noqa: F811
    cuda.set(OTHERS)
    models = [ckptwrap.autofit(network()) for _ in range(2)]
    models[0](torch.ones(4, 8)).sum().backward()
    ckptwrap.remove_checkpointing(models[0])
    assert cuda.is_expandable
    if later is not None:
        cuda.set(later)
    ckptwrap.remove_checkpointing(models[1])
    assert (cuda.settings, cuda.is_expandable) == expected
