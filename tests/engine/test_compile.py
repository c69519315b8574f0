"""The compiler around a wrapped block, and compiled or scripted code inside one."""

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from ckptwrap import checkpoint_wrapper
from ckptwrap.snapshot.call import Snapshot
from tests.oracle import STEPS, WIDTH, Custom, agree, backward, batch, block, counted, history, seed, train


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def test_a_full_graph_is_exact_and_still_recomputed(device):
    flops = []

    def run(model):
        y = torch.compile(model, backend="aot_eager", fullgraph=True)(x := batch(model))
        with FlopCounterMode(display=False) as counter:
            backward(y)
        flops.append(counter.get_total_flops())
        return y, x.grad

    agree(nn.Sequential(block()), run, at=["0"], device=device, replays=False)
    assert flops[STEPS:] == [plain + 2 * 5 * WIDTH * WIDTH for plain in flops[:STEPS]]


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_is_that_of_the_unwrapped_model(strict):
    def operators():
        graph = torch.export.export(model, (batch(model),), strict=strict).graph
        return [node.target for node in graph.nodes if node.op == "call_function"]

    model = nn.Sequential(block())
    expected = operators()
    checkpoint_wrapper(model[0])
    assert operators() == expected


def test_a_graph_break_inside_the_block_updates_buffers_once(device):
    def body(self, x):
        hidden = self.norm(self.first(x))
        torch._dynamo.graph_break()
        return hidden.sin()

    model = nn.Sequential(Custom(body, norm=nn.BatchNorm1d(WIDTH)))
    agree(model, lambda m: train(torch.compile(m, backend="eager")), at=["0"], device=device)


@pytest.mark.parametrize("traceable", [True, False])
def test_a_compiled_module_inside_a_region(traceable, device):
    def wrap(model, keep):
        checkpoint_wrapper(model, keep=keep)[1].compile(backend="aot_eager")

    # The compiler skips the frames of torch's own modules, but goes on watching for others.
    inner = Custom(lambda self, x: self.first(x).sin()) if traceable else block(nn.Dropout())
    with pytest.warns(UserWarning, match="'1' is compiled, so its whole forward is replayed"):
        agree(block(inner), wrap=wrap, keep=(), device=device)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_scripted_module_inside_a_region():
    def build():  # a deep copy of a scripted module has no leaves
        seed(0)
        return block(torch.jit.script(block(nn.BatchNorm1d(WIDTH), nn.Dropout())))

    with torch.jit.optimized_execution(False), counted(Snapshot, "rewind") as replays:
        assert history(checkpoint_wrapper(build()), train) == history(build(), train)
    assert len(replays) == 4  # one is on trial, to see whether TorchScript has warmed up
