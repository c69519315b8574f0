"""The real scheduler on the simulated device."""

import ast
from pathlib import Path

import pytest
import torch

from ckptwrap import offload
from ckptwrap.devices.clocks import Stream
from ckptwrap.errors import OffloadError
from ckptwrap.offload import bandwidth, pinned, put, would_move
from tests.offload.helpers import BYTES, N, put_away
from tests.offload.races import SCHEDULES

pytestmark = pytest.mark.usefixtures("no_gc")

WAITS = [
    (path.name, node.lineno)
    for path in sorted(Path(offload.__file__).parent.glob("*.py"))
    for node in ast.walk(ast.parse(path.read_text()))
    if isinstance(node, ast.Call) and getattr(node.func, "attr", None) in ("wait", "host_wait", "record_stream")
]


def forward(sim, tier, count=3):
    """Each block holds a whole tensor and a stepped one. Returns pairs of a ticket and its values, per block."""
    groups = []
    for _ in range(count):
        whole, wide = torch.randn(N), torch.randn(2 * N)
        groups.append(list(zip(put([sim.produce(whole), sim.produce(wide)[::2]], tier), [whole, wide[::2]])))
    return groups


def backward(sim, groups):
    results = []
    while groups:
        results += [(sim.consume(ticket.get()), values) for ticket, values in groups.pop()]
    return results


def two_steps(sim, tier):
    return backward(sim, forward(sim, tier)) + backward(sim, forward(sim, tier))


def last_blocks_only(sim, tier):
    groups = forward(sim, tier, 4)
    return backward(sim, [groups.pop(2)])


def interleaved_microbatches(sim, tier):
    first, second = forward(sim, tier), forward(sim, tier)
    results = backward(sim, first)
    third = forward(sim, tier)
    return results + backward(sim, second) + backward(sim, third)


def a_stream_per_phase(sim, tier):
    results, streams = [], []
    for _ in range(2):
        groups = forward(sim, tier)
        put([], tier)
        while groups:
            streams.append(sim.clocks.compute)
            sim.clocks.compute = Stream()
            results += backward(sim, [groups.pop()])
        streams.append(sim.clocks.compute)
        sim.clocks.compute = Stream()
    sim.drain(*streams)
    return results


SCENARIOS = [two_steps, last_blocks_only, interleaved_microbatches, a_stream_per_phase]


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("tier", ["cpu", "disk"])
def test_no_schedule_races_or_changes_a_value(simulate, tier, schedule, scenario):
    sim = simulate(schedule)
    results = scenario(sim, tier)
    sim.drain()
    assert sim.moved[sim.inbound] > 0
    assert not sim.races
    assert all(torch.equal(got, expected) for got, expected in results)
    assert sim.live_bytes == 0


@pytest.mark.parametrize("site", WAITS, ids=lambda site: f"{site[0]}:{site[1]}")
def test_taking_out_any_one_wait_is_a_race(simulate, site):
    sim = simulate(skipped=site)
    for scenario in SCENARIOS:
        scenario(sim, "disk" if site[0] == "disk.py" else "cpu")
    assert sim.races


def test_the_scan_finds_the_waits():
    assert {name for name, _ in WAITS} == {"disk.py", "piece.py", "pinned.py"}


@pytest.mark.parametrize("tier", ["cpu", "disk"])
def test_the_peak_depends_on_neither_depth_nor_schedule(simulate, tier):
    peaks = set()
    for schedule, count in zip(SCHEDULES, [4, 8, 12]):
        sim = simulate(schedule)
        backward(sim, forward(sim, tier, count))
        peaks.add(sim.peak_bytes)
    assert len(peaks) == 1
    assert peaks.pop() <= 2 * 4 * BYTES + 256  # Two blocks, each with its packed copy.


def test_later_steps_pin_nothing_and_the_host_never_waits(simulate):
    sim = simulate()
    backward(sim, forward(sim, "cpu"))
    pins = list(sim.pins)
    two_steps(sim, "cpu")
    assert sim.pins == pins
    assert sum(pins) == 3 * 2 * BYTES
    assert sim.host_waits == 0


def test_compute_waits_for_neither_the_newest_copy_out_nor_the_prefetch(simulate):
    sim = simulate()
    tickets = [put([sim.produce(torch.randn(N))], "cpu")[0] for _ in range(3)]
    compute, outbound, inbound = (sim.orders[stream] for stream in (sim.current(), sim.outbound, sim.inbound))
    tickets[2].get()
    assert (outbound.clock[outbound], compute.clock[outbound]) == (3, 2)
    tickets[1].get()
    assert (inbound.clock[inbound], compute.clock[inbound]) == (2, 1)


def test_the_disk_stages_through_one_small_buffer(simulate):
    sim = simulate()
    two_steps(sim, "disk")
    assert sim.pins == [2**17]


def test_the_pool_has_a_cap_and_works_again_after_reaching_it(simulate, monkeypatch):
    sim = simulate()
    monkeypatch.setattr(pinned, "cap_bytes", lambda: 4 * BYTES)
    with pytest.raises(OffloadError, match=r"cannot pin more.*offload='disk'"):
        put([sim.produce(torch.randn(5 * N))], "cpu")
    put([sim.produce(torch.randn(4 * N))], "cpu")
    assert sum(sim.pins) == 4 * BYTES


def test_the_cap_is_a_ranks_share_of_the_container(monkeypatch, tmp_path):
    (tmp_path / "job" / "task").mkdir(parents=True)
    for name, text in {"own": "0::/job/task", "job/memory.max": "8000", "job/task/memory.max": "max"}.items():
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr("ckptwrap.devices.cgroups.MEMBERSHIPS", tmp_path / "own")
    monkeypatch.setattr("ckptwrap.devices.cgroups.MOUNT", tmp_path)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert pinned.cap_bytes() == 3000


def test_nothing_moves_during_graph_capture(simulate):
    sim = simulate()
    tensor = sim.produce(torch.randn(N))
    assert would_move(tensor, "cpu")
    sim.capturing = True
    assert put_away([tensor], "cpu")[0].get() is tensor
    assert not sim.moved


def test_bandwidth_waits_for_the_copies_that_it_times(simulate):
    sim = simulate()
    assert bandwidth("cpu", "cpu") == sim.link_bytes_per_second
    measured = 1 / offload.speed._seconds_per_byte("cpu", sim)
    assert 0 < measured < sim.link_bytes_per_second
    assert sim.orders[sim.inbound].done == len(sim.orders[sim.inbound].queue) > 0
