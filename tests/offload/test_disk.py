import errno
import gc
import os
import random
import signal
import stat
import threading

import pytest
import torch

from ckptwrap.errors import OffloadError
from ckptwrap.offload import disk, put
from ckptwrap.offload.space import PAGE_BYTES, Space
from tests.offload.helpers import BYTES, N, put_away, watch

pytestmark = pytest.mark.usefixtures("no_gc")


def test_one_private_unlinked_file_lives_as_long_as_its_tickets(tier):
    tickets = [put_away([torch.randn(N)], tier) for _ in range(3)]
    fd = disk._files[tier].fd
    status = os.fstat(fd)
    assert (status.st_size, status.st_nlink, stat.S_IMODE(status.st_mode)) == (3 * BYTES, 0, 0o600)
    assert os.listdir(tier) == []
    tickets[-1][0].get()  # Leaves a prefetch behind.
    del tickets
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.fstat(fd)


def test_extents_are_reused(tier):
    first, second, third = (put_away([torch.full((N,), value)], tier) for value in (1.0, 2.0, 3.0))
    del first, third
    values = torch.randn(2 * N)
    (split,) = put_away([values.clone()], tier)
    assert os.fstat(disk._files[tier].fd).st_size == 3 * BYTES
    assert torch.equal(split.get(), values) and second[0].get().unique() == 2


def test_random_lengths_never_overlap_or_exceed_their_peak():
    space, live, peak = Space(), [], 0
    for _ in range(1000):
        nbytes = random.randint(1, 20 * PAGE_BYTES)
        live.append(space.take(nbytes))
        assert sum(stop - start for start, stop in live[-1]) == nbytes
        pages = [at for runs in live for start, stop in runs for at in range(start, stop, PAGE_BYTES)]
        peak = max(peak, len(pages))
        assert len(set(pages)) == len(pages) and max(pages) < peak * PAGE_BYTES
        while len(live) > random.randint(3, 12):
            space.give_back(live.pop(random.randrange(len(live))))


def test_short_writes_and_reads_are_continued(tier, monkeypatch):
    pwrite, preadv, values = os.pwrite, os.preadv, torch.randn(N)
    monkeypatch.setattr(os, "pwrite", lambda fd, data, at: pwrite(fd, data[:9999], at))
    monkeypatch.setattr(os, "preadv", lambda fd, buffers, at: preadv(fd, [buffers[0][:7777]], at))
    assert torch.equal(put_away([values.clone()], tier)[0].get(), values)


@pytest.mark.parametrize("next_call", ["put", "get"])
def test_a_full_disk_is_raised_by_the_next_call_and_does_not_outlast_it(tier, monkeypatch, next_call):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", full)
        tensor = torch.randn(N)
        source, tickets = watch(tensor), put([tensor], tier)
        with pytest.raises(OffloadError, match=f"{tier}.*No space left.*another directory"):
            put([], tier) if next_call == "put" else tickets[0].get()
    assert put_away([torch.ones(N)], tier)[0].get().unique() == 1
    del tensor, tickets
    assert source() is None


def test_a_file_cut_short_is_an_error_every_time(tier):
    (ticket,) = put_away([torch.randn(N)], tier)
    os.ftruncate(disk._files[tier].fd, BYTES - 5)
    for _ in range(2):
        with pytest.raises(OffloadError, match="ended 5 bytes early"):
            ticket.get()


def test_a_missing_directory_is_named(tier):
    with pytest.raises(OffloadError, match=f"cannot create.*{tier}/gone"):
        put([torch.randn(N)], f"{tier}/gone")


def test_put_returns_before_its_write_and_the_worker_may_collect_its_tickets(tier, monkeypatch):
    dropped, collected, pwrite = threading.Event(), threading.Event(), os.pwrite

    def collecting(*args):
        if dropped.wait(10) and not collected.is_set():
            gc.collect(0)
            collected.set()
        return pwrite(*args)

    monkeypatch.setattr(os, "pwrite", collecting)
    tensor = torch.randn(N)
    source, cycle = watch(tensor), put([tensor], tier)
    cycle.append(cycle)
    del tensor, cycle
    dropped.set()
    assert collected.wait(10)
    assert put_away([torch.ones(N)], tier)[0].get().unique() == 1
    assert source() is None


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_has_a_store_of_its_own(tier):
    tickets = [put([torch.full((N // 2,), value)], tier)[0] for value in (1.0, 2.0)]
    pid = os.fork()
    if pid == 0:
        code = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(10)
            with pytest.raises(OffloadError, match="before a fork"):
                tickets[0].get()
            tickets.clear()
            code = int(put_away([torch.full((N // 2,), 7.0)], tier)[0].get()[-1] != 7)
        finally:
            os._exit(code)
    assert os.waitpid(pid, 0)[1] == 0
    assert [ticket.get().unique() for ticket in tickets] == [1, 2]
