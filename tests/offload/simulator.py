"""A device made of CPU memory, whose streams delay their work and whose every access is checked for races.

A stream is a queue of deferred operations with a vector clock. Two accesses to the same bytes, one of them a write,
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

from ckptwrap.offload.devices import DeviceInterface
from ckptwrap.offload.layout import View

SCHEDULES = ["copies late", "copies early", "random"]


class Stream:
    def __init__(self):
        self.queue, self.done, self.clock = [], 0, Counter()


class Event(NamedTuple):
    stream: Stream
    position: int
    clock: Counter


class Block:
    def __init__(self, nbytes, owner):
        memory = np.full(nbytes + 64, 255, np.uint8)  # NaN in every floating type.
        self.array = memory[-memory.ctypes.data % 64 :][:nbytes]
        self.twin = torch.from_numpy(self.array).untyped_storage()  # Reaches the bytes without keeping them allocated.
        self.owner, self.borrowers, self.accesses = owner, [], []


class Simulator(DeviceInterface):
    has_streams = True

    def __init__(self, schedule="copies late", skipped=None):
        super().__init__(torch.device("cpu"))
        self.outbound, self.inbound, self.compute = Stream(), Stream(), Stream()
        self.schedule, self.skipped, self.capturing = schedule, skipped, False
        self.races, self.moved, self.host_waits, self.pins = [], Counter(), 0, []
        self.live_bytes = self.peak_bytes = 0
        self._blocks, self._hosts = {}, defaultdict(Stream)
        self._random, self._lock = random.Random(0), threading.RLock()

    def current(self):
        return self.compute

    def is_capturing(self):
        return self.capturing

    def record(self, stream):
        with self._lock:
            return Event(stream, len(stream.queue), stream.clock | self._host().clock)

    def wait(self, stream, event):
        with self._lock:
            if not self._is_skipped():
                stream.clock |= event.clock
                stream.queue.append(lambda: self._run(event.stream, event.position))

    def host_wait(self, event):
        with self._lock:
            if not self._is_skipped():
                self.host_waits += 1
                self._host().clock |= event.clock
                self._run(event.stream, event.position)

    def record_stream(self, tensor, stream):
        if not self._is_skipped():
            self._block_of(tensor).borrowers.append(stream)

    def copy(self, stream, target, source):
        self.moved[stream] += source.nbytes
        self.launch(stream, torch.Tensor.copy_, target, source)

    def empty(self, nbytes):
        with self._lock:
            block, tensor = self._allocate(nbytes, self.compute)
            self.live_bytes += nbytes
            self.peak_bytes = max(self.peak_bytes, self.live_bytes)
            self.launch(self.compute, lambda memory: memory.fill_(255), tensor)
            weakref.finalize(tensor.untyped_storage(), self._free, block).atexit = False
            return tensor

    def pin(self, nbytes):
        self.pins.append(nbytes)
        return self._allocate(nbytes, None)[1]

    def launch(self, stream, kernel, written, *read):
        """Queue `kernel(written, *read)`."""
        with self._lock:
            self._tick(stream)
            twins = [self._access(stream, tensor, tensor is written) for tensor in (written, *read)]
            stream.queue.append(lambda: kernel(*twins))
            is_early = self.schedule == "copies early" and stream in (self.outbound, self.inbound)
            if is_early or (self.schedule == "random" and self._random.random() < 0.5):
                self._run(stream, len(stream.queue))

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
        self.launch(self.compute, lambda memory: memory.copy_(values), tensor)
        return tensor

    def consume(self, tensor):
        """What the current stream reads in `tensor`. It is known after `drain`."""
        result = self._allocate(tensor.nbytes, None)[1].view(tensor.dtype).view(tensor.shape)
        self.launch(self.compute, torch.Tensor.copy_, result, tensor)
        return result

    def drain(self, *streams):
        with self._lock:
            for stream in (*streams, self.compute, self.outbound, self.inbound):
                self._run(stream, len(stream.queue))

    def _host(self):
        return self._hosts[threading.get_ident()]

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
            self.launch(block.owner, lambda memory: memory.fill_(255), torch.from_numpy(block.array))

    def _tick(self, stream):
        stream.clock |= self._host().clock
        stream.clock[stream] += 1

    def _access(self, stream, tensor, writing):
        block, view = self._block_of(tensor), View.of(tensor)
        for other, time, start, stop, wrote in block.accesses:
            if (
                (writing or wrote)
                and start < view.stop_bytes
                and view.start_bytes < stop
                and stream.clock[other] < time
            ):
                self.races.append((other, stream))
        block.accesses.append((stream, stream.clock[stream], view.start_bytes, view.stop_bytes, writing))
        return view.on(block.twin)

    def _run(self, stream, position):
        while stream.done < position:
            stream.done += 1
            stream.queue[stream.done - 1]()
