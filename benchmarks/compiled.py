"""`fit` on a compiled model, against inductor's own `activation_memory_budget` at the peak that this reaches."""

import argparse
import contextlib
import functools

import torch

import ckptwrap
from benchmarks import workloads, yardstick
from benchmarks.rivals import restart_with_steady_malloc
from benchmarks.timing import BySlice, Prepared


def _compiled(name: str, depth: int, is_whole: bool) -> workloads.Workload:
    workload = workloads.build(name, depth)
    torch._dynamo.config.recompile_limit = 256  # ResNet's blocks have many shapes
    for module in [workload.model] if is_whole else workload.blocks:
        module.compile(dynamic=False)
    return workload


def _theirs(name: str, depth: int, is_whole: bool, share: float) -> Prepared:
    workload = _compiled(name, depth, is_whole)
    with torch._functorch.config.patch(activation_memory_budget=share, enable_autograd_cache=False):
        workload.step().backward()
    return {"peak_bytes": yardstick.peak_bytes(workload.model, workload.step)}, workload.step


def _ours(name: str, depth: int, is_whole: bool, budget: int) -> Prepared:
    workload = _compiled(name, depth, is_whole)
    plan = ckptwrap.fit(workload.model, workload.step, budget, progress=False)
    workload.step().backward()
    return {"peak_bytes": yardstick.peak_bytes(workload.model, workload.step), "plan": str(plan)}, workload.step


def race(name: str, share: float, options: argparse.Namespace) -> None:
    model = name, options.depth, options.whole
    with contextlib.ExitStack() as stack:
        theirs = stack.enter_context(contextlib.closing(BySlice(functools.partial(_theirs, *model, share))))
        budget = theirs.figures["peak_bytes"]
        start = f"{name}, budget {share}: their peak {budget / 2**20:.0f} MiB"
        try:
            ours = stack.enter_context(contextlib.closing(BySlice(functools.partial(_ours, *model, budget))))
        except RuntimeError as error:
            return print(f"{start}; {error}", flush=True)
        seconds, (_, ratio) = BySlice.race([theirs, ours], options.rounds, "cpu")
    print(f"{start}, {seconds:.2f} s; ours {ours.figures['peak_bytes'] / budget:.3f} of that, {ratio:.3f} of the time")
    print(ours.figures["plan"] if options.plans else "", end="\n" * options.plans, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(workloads.WORKLOADS))
    parser.add_argument("--depth", type=int, default=4)
    parser.add_argument("--shares", type=float, nargs="+", default=[0.5, 0.2])
    parser.add_argument("--whole", action="store_true", help="compile the model, not each block")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--plans", action="store_true", help="print ours")
    options = parser.parse_args()
    restart_with_steady_malloc()
    for name in options.workloads:
        for share in options.shares:
            try:
                race(name, share, options)
            except EOFError:
                print(f"{name}, budget {share}: a rival's process died", flush=True)


if __name__ == "__main__":
    main()
