"""Devices other than the CPU: a made-up one without streams, and CUDA."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ckptwrap.offload import bandwidth, put
from tests.offload.helpers import BYTES, N, blocks, gradients, put_away, run_offloaded


class Far(torch.Tensor):
    """Real values that claim to be on the meta device."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        self = cls._make_wrapper_subclass(cls, values.shape, values.stride(), dtype=values.dtype, device="meta")
        self.held = values
        return self

    @classmethod
    def __torch_dispatch__(cls, *_):
        return NotImplemented


class FarDevice(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.bytes_out = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        far = was_far = any(isinstance(arg, Far) for arg in tree_leaves(args))
        if kwargs.get("device") is not None:
            far, kwargs["device"] = kwargs["device"].type == "meta", torch.device("cpu")
        out = op(*tree_map_only(Far, lambda tensor: tensor.held, args), **kwargs)
        if was_far and not far:
            self.bytes_out += out.nbytes
        if op.overloadpacket.__name__.endswith("_"):
            return args[0]
        return tree_map_only(torch.Tensor, Far, out) if far else out


@pytest.mark.parametrize("tier", ["cpu", "disk"])
def test_another_device_trains_through_plain_copies(tier, traffic):
    with FarDevice() as mode:
        model, x = blocks(3).to("meta"), torch.randn(256, 128).to("meta")
        expected, got = gradients(model, model(x)), gradients(model, run_offloaded(model, x, tier))
        assert mode.bytes_out == 6 * BYTES
        assert bool(traffic["read"]) == (tier == "disk")
        assert 0 < bandwidth(tier, "meta") < float("inf")
    assert_close([grad.held for grad in got], [grad.held for grad in expected], rtol=0, atol=0)


def test_another_device_keeps_strides_and_moves_distinct_bytes():
    with FarDevice() as mode:
        tensor = torch.randn(2 * N).to("meta")[::2].expand(3, N)
        back = put_away([tensor], "cpu")[0].get()
    assert mode.bytes_out == BYTES
    assert back.is_meta and back.stride() == (0, 2) and torch.equal(back.held, tensor.held)


@pytest.mark.cuda
@pytest.mark.parametrize("tier", ["cpu", "disk"])
class TestCuda:
    @pytest.mark.parametrize("own_stream", [False, True])
    def test_gradients_are_identical(self, tier, own_stream):
        with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
            model, x = blocks(8, 1024).cuda(), torch.randn(4096, 1024, device="cuda")
            expected = gradients(model, model(x))
            for _ in range(3):
                assert_close(gradients(model, run_offloaded(model, x, tier)), expected, rtol=0, atol=0)

    def test_only_the_newest_group_stays_on_the_device(self, tier):
        before = torch.cuda.memory_allocated()
        tickets = [put([torch.randn(N, device="cuda")], tier) for _ in range(8)]
        assert torch.cuda.memory_allocated() - before == BYTES
        del tickets
        assert torch.cuda.memory_allocated() == before

    def test_a_slow_producer_is_waited_for(self, tier):
        tensor = torch.zeros(512, 512, device="cuda")
        torch.cuda._sleep(10**8)
        (ticket,) = put_away([tensor.add_(1).t()[1::2]], tier)
        del tensor
        back = ticket.get()
        assert back.stride() == (2, 512) and back.unique().item() == 1

    def test_bandwidth_is_finite(self, tier):
        assert 0 < bandwidth(tier, "cuda") < float("inf")
