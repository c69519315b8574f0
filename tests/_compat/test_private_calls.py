"""Private torch calls that no other test would show to be broken on a CPU. The rest are covered where they are used."""

import threading

import pytest
import torch
from torch import nn

from ckptwrap import _compat
from ckptwrap.snapshot import memory


def test_the_allocation_log_has_bytes_and_marks_in_order():
    _compat.start_allocation_log()
    tensor = torch.empty(1000)
    _compat.mark_allocation_log()
    del tensor
    assert _compat.finish_allocation_log() == [4000, None, -4000]


def test_the_allocation_log_leaves_the_users_profiler_working():
    logs = []

    def log():
        _compat.start_allocation_log()
        torch.empty(10)
        logs.append(_compat.finish_allocation_log())

    log()
    with torch.profiler.profile() as run:
        assert _compat.profiler_is_running()
        thread = threading.Thread(target=log)
        thread.start()
        thread.join()
        torch.ones(1)
    assert logs == [[40, -40]] * 2
    assert "aten::ones" in {event.name for event in run.events()}


def test_a_storage_knows_whether_a_tensor_holds_it():
    tensor = torch.empty(4)
    storage = tensor.untyped_storage()
    assert _compat.tensors_on(storage) == 1
    del tensor
    assert _compat.tensors_on(storage) == 0


@pytest.mark.filterwarnings("ignore")
def test_every_kernel_setting_of_a_cuda_build_can_be_written_back(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    for read, write in _compat.kernel_settings():
        before = read()
        write(before)
        assert read() == before


def test_wrappers_are_seen_through():
    layer = nn.Linear(2, 2)
    assert _compat.inside_wrappers(torch.compile(layer, backend="eager")) is layer


def test_only_torchs_own_nodes_are_known_to_unpack_once():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad * ctx.saved_tensors[0]

    def unpack(tensor):
        answers.append(_compat.node_unpacks_once())
        return tensor

    answers = []
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpack):
        loss = Square.apply(torch.ones(3, requires_grad=True).sin()).sum()
    loss.backward()
    assert answers == [False, True] and not _compat.node_unpacks_once()


def test_bytecode_tells_what_is_done_with_each_name():
    def forward(self, x, log):
        self.counted += 1
        self.steps += 1
        self.table.data[0] += self.mask.data.max()
        log.append(self.logged)
        return x * self.steps, [*log, self.counted]

    uses = _compat.name_uses(forward.__code__)
    assert uses.incremented == {"counted", "steps"} and uses.returned == {"counted"} and uses.scaled == {"steps"}
    assert uses.appended == {("logged", "")} and uses.data_exposed == {"table"} and not uses.writes_local_data
    assert {"steps", "table"} <= uses.computed_with and not {"counted", "logged"} & uses.computed_with


def test_a_zero_tensor_has_no_checksum():
    assert memory.checksum(torch._efficientzerotensor((2**15,))) is None and memory.checksum(torch.ones(2)) is not None
