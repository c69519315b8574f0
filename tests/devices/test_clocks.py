"""The simulated card's clocks, against times that are worked out by hand."""

import cProfile
import sys

import pytest
import torch

from ckptwrap import devices
from ckptwrap.devices import cards, clocks, rates
from ckptwrap.devices.rates import Kernel
from ckptwrap.devices.simulated import SimulatedDevice

WAIT, H100 = clocks.WAIT_SECONDS, cards.named("H100")


@pytest.mark.parametrize(
    ("launch", "is_queued", "expected"),
    [((1, 3, 0), True, 1 + 30), ((3, 1, 0), True, 30 + 1), ((1, 3, 1), True, 40 + 10 * WAIT), ((1, 3, 1), False, 40)],
    ids=["the device is slower", "the host is slower", "each call waits", "a CPU"],
)
def test_host_and_device_overlap_until_the_host_waits(launch, is_queued, expected):
    assert clocks.elapsed_seconds([launch] * 10, is_queued) == pytest.approx(expected)


def test_a_backlog_hides_the_host_up_to_its_first_wait():
    assert clocks.occupied_seconds([(5, 1, 0)] * 3) == 3
    assert clocks.occupied_seconds([(5, 1, 0), (5, 1, 1), (5, 1, 0)]) == pytest.approx(2 + WAIT + 5 + 1)


def test_a_product_of_few_rows_is_bound_by_reading_the_weight():
    few, twice, many, double = (
        H100.rates().seconds(Kernel.product(rows, 4096, 128256, torch.bfloat16)) for rows in (16, 32, 8192, 16384)
    )
    assert twice / few < 1.05 and few > 4096 * 128256 * 2 / H100.bytes_per_second
    assert double / many == pytest.approx(2, rel=0.02) and many > 2 * 8192 * 4096 * 128256 / H100.half_flops


@pytest.mark.parametrize("waits", [0, 1])
def test_work_that_stands_for_several_runs_takes_as_long_as_they_do(waits):
    def chunk(card):
        card.launch(Kernel(rates.CONTIGUOUS, 1e8))
        card.advance(1e-4, 0, waits)

    whole, short = SimulatedDevice(H100), SimulatedDevice(H100)
    for _ in range(3):
        for _ in range(4):
            chunk(whole)
        whole.advance(0, 1e-3)
    with short.repeated(3):
        with short.repeated(4):
            assert short.repeats == 12
            chunk(short)
        short.advance(0, 1e-3)
    assert short.clocks.finished_seconds == pytest.approx(whole.clocks.finished_seconds) and short.repeats == 1


@pytest.mark.parametrize(("compute_seconds", "expected"), [(0.1, 0.1), (0.01, 0.05)])
def test_a_copy_hides_behind_compute_and_its_consumer_waits_for_it(compute_seconds, expected):
    card = SimulatedDevice(H100)
    data = card.pin(int(0.05 * card.link_bytes_per_second))
    card.copy(card.inbound, data, data)
    card.advance(0, compute_seconds)
    card.wait(card.current(), card.record(card.inbound))
    assert card.clocks.host_seconds < 1e-3
    assert card.clocks.finished_seconds == pytest.approx(expected, rel=0.01)


def test_both_directions_of_the_link_are_slower_together():
    card = SimulatedDevice(H100)
    data = card.pin(2**30)
    for stream in (card.outbound, card.inbound):
        card.copy(stream, data, data)
    assert card.inbound.seconds > 1.1 * card.outbound.seconds and card.offloaded_bytes == 2**30


def test_pythons_time_follows_its_calls_and_a_users_profiler_goes_on():
    def host_seconds(calls):
        with SimulatedDevice(H100).stopwatch() as elapsed:
            for _ in range(calls):
                len("")
        return elapsed.host_seconds

    with cProfile.Profile():
        profiler, (few, again, many) = sys.getprofile(), map(host_seconds, (1000, 1000, 3000))
        assert sys.getprofile() is profiler
    assert few == again and many == pytest.approx(3 * few, rel=0.02)


def test_a_stand_in_is_for_the_cpu_and_for_the_length_of_its_block():
    card = SimulatedDevice(H100)
    with devices.standing_in(card):
        assert devices.of(devices.CPU) is card and devices.of(torch.device("meta")) is not card
    assert type(devices.of(devices.CPU)) is devices.Device


def test_a_real_device_measures_its_rates_and_times_an_operator(device):
    own, matrix = devices.of(device), torch.ones(64, 64, device=device)
    result, seconds = own.timed(torch.mm, (matrix, matrix), {})
    own.synchronize()
    assert result[0, 0] == 64 and seconds() > 0 and own.free_bytes() > 0
    small, large = (own.rates.seconds(Kernel.product(side, side, side, torch.float32)) for side in (64, 4096))
    assert 0 < small < large
