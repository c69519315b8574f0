"""Every way of running one workload, sharing one set of weights so that all fit in memory and meet the same caches."""

import functools
import os
import sys
from dataclasses import dataclass

import torch
from torch import nn

import ckptwrap
from benchmarks import peers, workloads


@dataclass
class Bench:
    name: str
    depth: int | None
    device: str = "cpu"
    scale: int = 1
    bf16: bool = False

    def __post_init__(self) -> None:
        self._weights: list[nn.Parameter] | None = None

    def fresh(self) -> workloads.Workload:
        with torch.device(self.device):
            workload = workloads.build(self.name, self.depth, self.scale)
        if self.bf16:
            workload = workload._replace(step=torch.autocast(self.device, torch.bfloat16)(workload.step))
        self._weights = self._weights or list(workload.model.parameters())
        for own, shared in zip(workload.model.parameters(), self._weights):
            own.data = shared.data
        return workload

    def peer(self, name: str) -> workloads.Workload:
        workload = self.fresh()
        if name == "fairscale":
            from fairscale.nn.checkpoint import checkpoint_wrapper

            for block in workload.blocks:
                checkpoint_wrapper(block)
        else:
            peers.PEERS[name](workload.blocks)
        return workload

    def compiled(self, memory_budget: float, backend: str) -> workloads.Workload:
        """Each block compiled, with the partitioner's budget; 1.0 is the compiler's own unwrapped baseline."""
        workload = self.fresh()
        torch._dynamo.config.recompile_limit = 256
        # A new function each time: the compiler's cache does not know about the budget.
        compiler = functools.partial(torch._dynamo.lookup_backend(backend))
        for block in workload.blocks:
            block.compile(backend=compiler)
        with torch._functorch.config.patch(activation_memory_budget=memory_budget, enable_autograd_cache=False):
            workload.step().backward()
        return workload

    def fitted(self, budget: int, **options: object) -> tuple[workloads.Workload, ckptwrap.Plan]:
        workload = self.fresh()
        return workload, ckptwrap.fit(workload.model, workload.step, budget, progress=False, **options)


def restart_with_steady_malloc() -> None:
    """Large blocks stay with the process, so that page faults do not drown the timings. glibc reads this at start."""
    wanted = dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(2**34))
    if not wanted.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, {**os.environ, **wanted})
