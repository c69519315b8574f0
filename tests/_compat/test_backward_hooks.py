"""Why `patches.surrounded_backward` stands in for autograd's engine: each public hook misses something that it sees.

A measured step needs backward's roots before the first node runs, and needs to hear of its end and of its errors.
If torch makes one of these tests fail, that hook may have become able to replace the patch.
"""

import threading

import pytest
import torch
from torch.autograd.graph import get_gradient_edge, register_multi_grad_hook
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ckptwrap import _compat


@pytest.fixture
def heard():
    """A log in which the stand-in notes the start of each backward, and its end or its error."""
    log = []

    def around(_roots, _retains_graph, run):
        log.append("start")
        try:
            return run()
        except Exception as error:
            log.append(type(error))
            raise
        finally:
            log.append("end")

    with _compat.surrounded_backward.hold(around):
        yield log


def output():
    return torch.ones(4, requires_grad=True).exp()


HOOKS = {
    "tensor": lambda tensor, hook: tensor.register_hook(hook),
    "node": lambda tensor, hook: tensor.grad_fn.register_prehook(hook),
    "multi-grad": lambda tensor, hook: register_multi_grad_hook([tensor], hook, mode="any"),
}


@pytest.mark.parametrize("kind", HOOKS)
def test_a_hook_on_the_models_output_runs_after_the_losses_backward(heard, kind):
    """That is where the gradient of the logits is made, which is often the step's peak."""
    HOOKS[kind](logits := output(), lambda _: heard.append("hook"))
    (loss := logits.logsumexp(0)).grad_fn.register_hook(lambda *_: heard.append("loss"))
    loss.backward()
    assert heard == ["start", "loss", "hook", "end"]


def test_a_queued_callback_is_not_called_when_backward_fails(heard):
    def run_out(_):
        raise torch.OutOfMemoryError

    (hidden := output()).register_hook(run_out)
    (loss := hidden.sum()).register_hook(lambda _: _compat.after_backward(lambda: heard.append("callback")))
    with pytest.raises(torch.OutOfMemoryError):
        loss.backward()
    assert heard == ["start", torch.OutOfMemoryError, "end"]


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def test_a_hook_cannot_take_a_dispatch_mode_off_for_the_rest_of_backward():
    """The mode that measures the loss must be off in backward, where it would have gradients summed out of place."""
    modes = []
    (hidden := output()).register_hook(lambda _: modes.append(_compat.count_dispatch_modes()))
    (loss := hidden.sum()).register_hook(lambda _: _compat.set_lowest_mode(None, lambda mode: type(mode) is Passing))
    with Passing():
        before = _compat.count_dispatch_modes()
        loss.backward()
    assert modes == [before]


class Listening(TorchFunctionMode):
    def __init__(self):
        self.names = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.names.append(func.__name__)
        return func(*args, **(kwargs or {}))


def on_another_thread(loss):
    (thread := threading.Thread(target=loss.backward)).start()
    thread.join()


def through_the_engine(loss):
    """As Megatron's pipeline schedules do, for outputs whose memory they have freed."""
    torch.autograd.Variable._execution_engine.run_backward(
        tensors=(loss,),
        grad_tensors=(torch.ones(()),),
        keep_graph=False,
        create_graph=False,
        inputs=(),
        allow_unreachable=True,
        accumulate_grad=True,
    )


def from_an_edge(loss):
    torch.autograd.backward([get_gradient_edge(loss)], [torch.ones(())])


@pytest.mark.parametrize("backward", [on_another_thread, through_the_engine, from_an_edge])
def test_a_function_mode_misses_some_backwards(heard, backward):
    with Listening() as usual:
        output().sum().backward()
    with Listening() as mode:
        backward(output().sum())
    assert "backward" in usual.names and "backward" not in mode.names
    assert heard == ["start", "end"] * 2
