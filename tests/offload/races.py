"""The simulated card, with real bytes in CPU memory: its streams delay their work, and each access is checked.

Each stream gets a queue of deferred operations and a vector clock. Two accesses to the same bytes, one of them a write,
must be ordered by those clocks. Allocating and freeing count as writes on the stream that owns the memory, since the
allocator reissues a freed block there at once.
"""

import os
import random
import sys
import threading
import weakref
from collections import Counter, defaultdict
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch

from ckptwrap.devices import Device, cards
from ckptwrap.devices.simulated import SimulatedDevice
from ckptwrap.offload.layout import View

SCHEDULES = ["copies late", "copies early", "random"]


class Order:
    """The deferred operations of a stream or of a host thread, and its vector clock."""

    def __init__(self):
        self.queue, self.done, self.clock = [], 0, Counter()


class Event(NamedTuple):
    seconds: float  # the card's own event
    order: Order
    position: int
    clock: Counter


class Block:
    def __init__(self, nbytes, owner):
        memory = np.full(nbytes + 64, 255, np.uint8)  # NaN in every floating type.
        self.array = memory[-memory.ctypes.data % 64 :][:nbytes]
        self.twin = torch.from_numpy(self.array).untyped_storage()  # Reaches the bytes without keeping them allocated.
        self.owner, self.borrowers, self.accesses = owner, [], []


class CheckedCard(SimulatedDevice):
    has_values = True
    synchronize = Device.synchronize

    def __init__(self, schedule="copies late", skipped=None):
        super().__init__(cards.named("H100"))
        self.schedule, self.skipped, self.capturing = schedule, skipped, False
        self.races, self.moved, self.host_waits, self.pins = [], Counter(), 0, []
        self.live_bytes = self.peak_bytes = 0
        self.orders = defaultdict(Order)  # by stream, or by a host thread's id
        self._blocks, self._random, self._lock = {}, random.Random(0), threading.RLock()

    def is_capturing(self):
        return self.capturing

    def record(self, stream):
        with self._lock:
            order = self.orders[stream]
            return Event(super().record(stream), order, len(order.queue), order.clock | self._host().clock)

    def wait(self, stream, event):
        with self._lock:
            if not self._is_skipped():
                super().wait(stream, event.seconds)
                self.orders[stream].clock |= event.clock
                self.orders[stream].queue.append(lambda: self._run(event.order, event.position))

    def host_wait(self, event):
        with self._lock:
            if not self._is_skipped():
                super().host_wait(event.seconds)
                self.host_waits += 1
                self._host().clock |= event.clock
                self._run(event.order, event.position)

    def record_stream(self, tensor, stream):
        if not self._is_skipped():
            self._block_of(tensor).borrowers.append(stream)

    def copy(self, stream, target, source):
        if stream in (self.outbound, self.inbound):
            super().copy(stream, target, source)
        self.moved[stream] += source.nbytes
        self.defer(stream, torch.Tensor.copy_, target, source)

    def empty(self, nbytes):
        with self._lock:
            block, tensor = self._allocate(nbytes, self.current())
            self.live_bytes += nbytes
            self.peak_bytes = max(self.peak_bytes, self.live_bytes)
            self.defer(self.current(), lambda memory: memory.fill_(255), tensor)
            weakref.finalize(tensor.untyped_storage(), self._free, block).atexit = False
            return tensor

    def pin(self, nbytes):
        self.pins.append(nbytes)
        return self._allocate(nbytes, None)[1]

    def defer(self, stream, kernel, written, *read):
        """Queue `kernel(written, *read)`."""
        with self._lock:
            self._tick(order := self.orders[stream])
            twins = [self._access(order, tensor, tensor is written) for tensor in (written, *read)]
            order.queue.append(lambda: kernel(*twins))
            is_early = self.schedule == "copies early" and stream in (self.outbound, self.inbound)
            if is_early or (self.schedule == "random" and self._random.random() < 0.5):
                self._run(order, len(order.queue))

    def host_access(self, tensor, writing):
        with self._lock:
            self._tick(self._host())
            self._access(self._host(), tensor, writing)

    def submit(self, executor, work, *args):
        """Run `work` on a real thread. Its result orders the thread that waits for it after all that it did."""
        clock = Counter()

        def run():
            outcome = work(*args)
            clock.update(self._host().clock)
            return outcome

        def result():
            outcome = future.result()
            self._host().clock |= clock
            return outcome

        future = executor.submit(run)
        return SimpleNamespace(result=result, cancel=future.cancel)

    def produce(self, values):
        """A device tensor that the current stream fills with `values`, some time later."""
        tensor = self.empty(values.nbytes).view(values.dtype).view(values.shape)
        self.defer(self.current(), lambda memory: memory.copy_(values), tensor)
        return tensor

    def consume(self, tensor):
        """What the current stream reads in `tensor`. It is known after `drain`."""
        result = self._allocate(tensor.nbytes, None)[1].view(tensor.dtype).view(tensor.shape)
        self.defer(self.current(), torch.Tensor.copy_, result, tensor)
        return result

    def drain(self, *streams):
        with self._lock:
            for stream in (*streams, self.current(), self.outbound, self.inbound):
                self._run(self.orders[stream], len(self.orders[stream].queue))

    def _host(self):
        return self.orders[threading.get_ident()]

    def _is_skipped(self):
        caller = sys._getframe(2)
        return (os.path.basename(caller.f_code.co_filename), caller.f_lineno) == self.skipped

    def _allocate(self, nbytes, owner):
        block = Block(nbytes, owner)
        self._blocks[block.twin.data_ptr()] = block
        return block, torch.from_numpy(block.array)

    def _block_of(self, tensor):
        return self._blocks[tensor.untyped_storage().data_ptr()]

    def _free(self, block):
        with self._lock:
            self.live_bytes -= len(block.array)
            for stream in block.borrowers:
                self.wait(block.owner, self.record(stream))
            self.defer(block.owner, lambda memory: memory.fill_(255), torch.from_numpy(block.array))

    def _tick(self, order):
        order.clock |= self._host().clock
        order.clock[order] += 1

    def _access(self, order, tensor, writing):
        block, view = self._block_of(tensor), View.of(tensor)
        for other, time, start, stop, wrote in block.accesses:
            if (writing or wrote) and start < view.stop_bytes and view.start_bytes < stop and order.clock[other] < time:
                self.races.append((other, order))
        block.accesses.append((order, order.clock[order], view.start_bytes, view.stop_bytes, writing))
        return view.on(block.twin)

    def _run(self, order, position):
        while order.done < position:
            order.done += 1
            order.queue[order.done - 1]()
