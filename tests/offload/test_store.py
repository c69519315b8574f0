"""Scheduling and lifetimes, on the disk tier with CPU tensors."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from benchmarks.yardstick import peak_bytes, peak_of
from ckptwrap.offload import bandwidth, put
from tests.offload.helpers import BYTES, N, blocks, gradients, put_away, run_offloaded, watch

pytestmark = pytest.mark.usefixtures("no_gc")


@pytest.mark.parametrize("autocast", [False, True])
def test_gradients_are_identical_twice_over(tier, traffic, autocast):
    model, x = blocks(4), torch.randn(256, 128)
    with torch.autocast("cpu", enabled=autocast):
        expected, output = gradients(model, model(x)), run_offloaded(model, x, tier)
    torch.autograd.grad(output.sum(), model[0][0].weight, retain_graph=True)
    assert_close(gradients(model, output), expected, rtol=0, atol=0)
    assert len(traffic["read"]) > len(traffic["write"]) == 8


def test_the_peak_does_not_grow_with_depth(tier):
    x = torch.randn(256, 128)

    def peak(model):
        return peak_bytes(model, lambda: run_offloaded(model, x, tier).sum())

    assert peak(blocks(4)) == peak(blocks(16)) < 8 * BYTES


def test_a_source_is_held_until_the_next_put(tier):
    tensor = torch.randn(N)
    source, tickets = watch(tensor), put([tensor], tier)
    del tensor
    assert source() is not None
    tickets += put([torch.randn(N)], tier)
    assert source() is None


def test_the_newest_group_is_handed_back_and_then_let_go(tier, traffic):
    tensor = torch.randn(N)
    source, values, (ticket,) = watch(tensor), tensor.clone(), put([tensor], tier)
    del tensor
    back = ticket.get()
    assert back.untyped_storage() is source() and not traffic["read"]
    del back
    assert source() is None
    assert torch.equal(ticket.get(), values)


def test_the_first_get_prefetches_its_group_in_order_and_the_previous_live_one(tier, traffic):
    groups = [put_away([torch.randn(size * N) for size in sizes], tier) for sizes in [[1], [2, 3], [4], [], [5, 6]]]
    del groups[2]
    groups[-1][0].get()
    assert traffic["read"] == [size * BYTES for size in (5, 6, 2, 3)]
    groups[-1][1].get(), groups[1][0].get(), groups[1][1].get()
    assert traffic["read"] == [size * BYTES for size in (5, 6, 2, 3, 1)]


def test_a_group_that_was_read_is_not_prefetched_again(tier, traffic):
    first, second = put_away([torch.randn(N)], tier), put_away([torch.randn(2 * N)], tier)
    first[0].get(), second[0].get()
    assert traffic["read"] == [BYTES, 2 * BYTES]


def test_a_reloaded_tensor_belongs_to_the_caller(tier, traffic):
    (ticket,) = put_away([torch.randn(N)], tier)
    back = ticket.get()
    buffer = watch(back)
    assert ticket.get().data_ptr() == back.data_ptr() and traffic["read"] == [BYTES]
    del back
    assert buffer() is None


@pytest.mark.parametrize("last_is_read", [True, False])
def test_a_shared_tensor_moves_once_each_way_and_goes_with_its_last_reader(tier, traffic, last_is_read):
    mask = torch.randn(N)
    tickets = [put_away([mask.detach()], tier)[0] for _ in range(4)]
    del mask
    buffer = [watch(ticket.get()) for ticket in tickets[:0:-1]][-1]
    assert buffer() is not None
    tickets[0].get() if last_is_read else tickets.pop(0)
    assert buffer() is None
    assert traffic == {"write": [BYTES], "read": [BYTES]}


def test_a_changed_tensor_is_not_shared(tier):
    tensor = torch.zeros(N)
    tickets = put_away([tensor], tier) + put_away([tensor.add_(1)], tier)
    del tensor
    assert [ticket.get().max().item() for ticket in tickets] == [0, 1]


def test_tensors_that_follow_each_other_at_one_address_are_not_shared(tier):
    memory = torch.zeros(N).numpy()
    tickets = []
    for value in range(6):
        memory[:] = value
        tickets += put_away([torch.from_numpy(memory)], tier)
    assert [ticket.get().max().item() for ticket in tickets] == list(range(6))


def test_a_source_resized_to_nothing_is_reloaded(tier):
    tensor = torch.ones(N)
    (ticket,) = put_away([tensor], tier)
    tensor.untyped_storage().resize_(0)
    assert torch.equal(ticket.get(), torch.ones(N))


def test_dropping_the_tickets_frees_sources_in_flight(tier):
    tensors = [torch.randn(N) for _ in range(8)]
    sources, tickets = list(map(watch, tensors)), put(tensors, tier)
    del tensors, tickets
    assert not any(source() for source in sources)


def test_threads_may_put_and_get_at_once(tier):
    def fill(value):
        return [put([torch.full((N,), value)], tier)[0] for _ in range(4)]

    with ThreadPoolExecutor(3) as pool:
        tickets = [ticket for some in pool.map(fill, range(3)) for ticket in some]
        found = list(pool.map(lambda ticket: ticket.get().unique().item(), tickets))
    assert found == [0] * 4 + [1] * 4 + [2] * 4


def test_a_prefetch_under_inference_mode_gives_ordinary_tensors(tier):
    tickets = put_away([torch.ones(N), torch.ones(3 * N)[::3]], tier)
    with torch.inference_mode():
        assert not tickets[0].get().is_inference()
    assert torch.equal(tickets[1].get(), torch.ones(N))


def test_bandwidth_is_measured_once_in_little_memory(tier, traffic):
    assert peak_of(lambda: bandwidth(tier, "cpu")) == 2**20
    writes = len(traffic["write"])
    assert 0 < bandwidth(tier, torch.device("cpu")) < bandwidth("cpu", "cpu")
    assert len(traffic["write"]) == writes > 0
