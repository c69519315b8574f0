"""Two real processes, started once and reused.

def scenario(size):             # top level, so that the ranks can import it
    ...                         # may assert; `rank()` and `device()` say where it runs

def test_something(pair):       # the fixture is in conftest.py
    first, second = pair.run(scenario, 8)
"""

import datetime
import faulthandler
import gc
import multiprocessing
import multiprocessing.connection
import os
import pickle
import random
import sys
import tempfile
import time
import traceback

import numpy as np
import torch
import torch.distributed as dist

TIMEOUT_SECONDS = 120
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def on_gpus():
    return torch.cuda.is_available()


def over_nccl():
    """NCCL refuses two ranks on one GPU, so there they share it through gloo."""
    return torch.cuda.device_count() >= 2 and dist.is_nccl_available()


def rank():
    return dist.get_rank()


def device():
    return torch.device("cuda", rank() % torch.cuda.device_count()) if on_gpus() else torch.device("cpu")


class RankFailed(AssertionError):
    """A rank raised, died or did not answer in time."""


class Pair:
    def __init__(self):
        self.processes, self._pipes, self._folder = [], [], None

    def run(self, function, *args, **kwargs):
        """Call `function` on both ranks and return both results. After a failure the next call gets a new pair."""
        message = pickle.dumps((function, args, kwargs))
        if not self.processes:
            self._start()
        try:
            for pipe in self._pipes:
                pipe.send_bytes(message)
            return self._collect()
        except BaseException:  # the other rank may be waiting in a collective
            self.close()
            raise

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch", "torch._dynamo", "torch.distributed.fsdp", "pytest", "ckptwrap"])
        self._folder = tempfile.TemporaryDirectory()
        for index in range(2):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(index, self._folder.name, theirs), daemon=True)
            process.start()
            theirs.close()
            self.processes.append(process)
            self._pipes.append(ours)

    def _collect(self):
        results, deadline = {}, time.monotonic() + TIMEOUT_SECONDS
        while waiting := [pipe for pipe in self._pipes if pipe not in results]:
            ready = multiprocessing.connection.wait(waiting, max(deadline - time.monotonic(), 0))
            if not ready:
                raise RankFailed(f"rank {self._pipes.index(waiting[0])} did not answer in {TIMEOUT_SECONDS} s")
            for pipe in ready:
                try:
                    failure, results[pipe] = pickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    process = self.processes[self._pipes.index(pipe)]
                    process.join(TIMEOUT_SECONDS)
                    failure = f"the process died with exit code {process.exitcode}"
                if failure:
                    raise RankFailed(f"on rank {self._pipes.index(pipe)}: {failure}")
        return [results[pipe] for pipe in self._pipes]

    def close(self):
        for process in self.processes:
            process.kill()
        for process, pipe in zip(self.processes, self._pipes):
            process.join()
            pipe.close()
        if self._folder is not None:
            self._folder.cleanup()
        self.processes, self._pipes, self._folder = [], [], None


def _give_gloo_one_worker():
    """Its two workers record a finished collective's name without a lock, and at times free that string twice.

    `init_process_group` passes no options on to gloo, so they go in through the constructor.
    """
    gloo = dist.ProcessGroupGloo
    construct = gloo.__init__

    def with_one_worker(self, store, rank, size, timeout):
        options = gloo._Options()
        options._devices, options._threads, options._timeout = [gloo.create_device(interface=LOOPBACK)], 1, timeout
        construct(self, store, rank, size, options)

    gloo.__init__ = with_one_worker


def _serve(index, folder, pipe):
    faulthandler.enable()
    gc.freeze()  # as in the test process
    if sys.platform == "linux":
        # gloo's socket thread spins while another thread holds its lock, so it must not preempt that thread on waking.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    _give_gloo_one_worker()
    os.environ.update(GLOO_SOCKET_IFNAME=LOOPBACK, NCCL_SOCKET_IFNAME=LOOPBACK)
    torch.set_num_threads(1)
    if on_gpus():
        torch.cuda.set_device(index % torch.cuda.device_count())
    if not over_nccl():
        os.environ["ENABLE_NCCL_BASE_COLLECTIVES"] = "0"  # fairscale reads it on import
    dist.init_process_group(
        "nccl" if over_nccl() else "gloo",
        store=dist.FileStore(os.path.join(folder, "store"), 2),
        rank=index,
        world_size=2,
        timeout=datetime.timedelta(seconds=TIMEOUT_SECONDS),
    )
    while True:
        try:
            message = pipe.recv_bytes()
        except EOFError:  # the test process is gone
            os._exit(0)
        try:
            function, args, kwargs = pickle.loads(message)
            for seed in (torch.manual_seed, random.seed, np.random.seed):
                seed(0)
            reply = pickle.dumps((None, function(*args, **kwargs)))
        except BaseException:  # pytest's own failures are not Exceptions
            reply = pickle.dumps((traceback.format_exc(), None))
        pipe.send_bytes(reply)
