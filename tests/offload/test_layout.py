"""What moves, and that it comes back as it left."""

import math
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from ckptwrap.offload import MIN_BYTES, resolve_tier, would_move
from tests.offload.helpers import BYTES, N, put_away, watch

LAYOUTS = {
    "transposed": lambda: torch.randn(256, 128).t(),
    "channels last": lambda: torch.randn(2, 16, 32, 32).contiguous(memory_format=torch.channels_last),
    "offset": lambda: torch.randn(2 * N)[N // 2 + 3 :],
    "stepped": lambda: torch.randn(256, 512)[1::2, 3::3],
    "expanded": lambda: torch.randn(N, 1).expand(3, N, 2),
    "expanded and stepped": lambda: torch.randn(3 * N)[1::3].expand(2, N),
    "windows": lambda: torch.randn(N).unfold(0, 4, 2),
    "conjugated": lambda: torch.randn(N, dtype=torch.complex128).conj(),
    "negated": lambda: torch.randn(N, dtype=torch.complex64).conj().imag,
    "bool": lambda: (torch.randn(5 * N) > 0)[5::2],
    "bfloat16": lambda: torch.randn(2 * N).bfloat16()[1:],
    "numpy": lambda: torch.from_numpy(torch.randn(2 * N).numpy()[3:]),
}


def layout_of(tensor):
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg(), tensor.data_ptr() % 64


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_survives(name, tier):
    tensor = LAYOUTS[name]()
    layout, values, source = layout_of(tensor), tensor.clone(), watch(tensor)
    (ticket,) = put_away([tensor], tier)
    del tensor
    assert source() is None
    back = ticket.get()
    assert layout_of(back) == layout
    assert torch.equal(back, values)


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 4 * N), st.integers(1, 5), st.booleans()), min_size=1, max_size=4))
def test_views_of_one_storage_alias_as_before(specs):
    def views(base):
        return [(base.view(torch.int16) if half else base)[start::step][:N] for start, step, half in specs]

    base = torch.randint(2**30, (10 * N,), dtype=torch.int32)
    tickets = put_away(views(base.clone()), "disk")
    plain, back = views(base), [ticket.get() for ticket in tickets]
    for tensors in (plain, back):
        tensors[0].add_(1)
    assert all(map(torch.equal, back, plain))


@pytest.mark.parametrize(
    "make",
    [
        lambda: [torch.randn(N).expand(50, N)],
        lambda: [torch.randn(9 * N)[N : 2 * N]],
        lambda: [torch.randn(N // 8, 72)[:, 8:16]],
        lambda: list(torch.randn(N // 8, 8).chunk(2, dim=1)),
        lambda: [torch.randn(N)] * 3,
    ],
    ids=["expanded", "slice", "columns", "halves", "repeated"],
)
def test_only_distinct_bytes_move(make, tier, traffic):
    put_away(make(), tier)
    assert traffic["write"] == [BYTES]


def test_a_wrapper_subclass_moves_in_parts(tier, traffic):
    a, b = torch.randn(N), torch.randn(N)
    back = put_away([TwoTensor(a.clone(), b.clone())], tier)[0].get()
    assert traffic["read"] == [BYTES, BYTES]
    assert type(back) is TwoTensor and torch.equal(back.a, a) and torch.equal(back.b, b)


def test_a_dtensor_moves_its_shard(tier, traffic, tmp_path, monkeypatch):
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        values, mesh = torch.randn(N), init_device_mesh("cpu", (1,))
        back = put_away([DTensor.from_local(values.clone(), mesh, [Shard(0)])], tier)[0].get()
        assert traffic["read"] == [BYTES]
        assert back.placements == (Shard(0),) and torch.equal(back.to_local(), values)
    finally:
        torch.distributed.destroy_process_group()


class Unknown(torch.Tensor):
    pass


STAYING = {
    "small": lambda: torch.randn(MIN_BYTES // 4 - 1),
    "small but expanded": lambda: torch.randn(4).expand(N, 4),
    "empty": lambda: torch.randn(N).expand(0, N),
    "parameter": lambda: nn.Parameter(torch.randn(N)),
    "view of a frozen parameter": lambda: nn.Parameter(torch.randn(N, 2), requires_grad=False).t(),
    "cast of a parameter": lambda: nn.Parameter(torch.randn(N, 2)).bfloat16().t(),
    "sparse": lambda: torch.randn(N).to_sparse(),
    "nested": lambda: torch.nested.nested_tensor([torch.randn(N), torch.randn(N + 1)], layout=torch.jagged),
    "meta": lambda: torch.empty(N, device="meta"),
    "unknown subclass": lambda: torch.randn(N).as_subclass(Unknown),
    "inference": torch.inference_mode()(lambda: torch.randn(N)),
    "misaligned": lambda: torch.frombuffer(bytearray(BYTES + 1), dtype=torch.float32, offset=1),
}


@pytest.mark.parametrize("name", STAYING)
def test_what_stays(name, tier):
    tensor = STAYING[name]()
    assert not would_move(tensor, tier)
    assert put_away([tensor], tier)[0].get() is tensor


def test_a_cpu_tensor_moves_only_to_a_disk():
    tensor = torch.randn(MIN_BYTES // 4)
    assert would_move(tensor, "disk") and not would_move(tensor, "cpu")


def test_the_wrappers_of_torch_func_stay():
    answers = []
    torch.vmap(lambda row: answers.append(would_move(row, "disk")) or row)(torch.randn(2, N))
    assert answers == [False]


def test_resolve_tier(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "disk").mkdir()
    choices = [None, False, True, "cpu", "disk", Path("disk"), "./disk"]
    assert list(map(resolve_tier, choices)) == [None, None, "cpu", "cpu", "disk", *[str(tmp_path / "disk")] * 2]


@pytest.mark.parametrize(
    ("offload", "error"),
    [("gpu", ValueError), ("", ValueError), (__file__, ValueError), (1, TypeError), (math.pi, TypeError)],
    ids=["unknown", "empty", "file", "int", "float"],
)
def test_resolve_tier_names_the_choices(offload, error):
    with pytest.raises(error, match="'cpu', 'disk' or a directory"):
        resolve_tier(offload)
