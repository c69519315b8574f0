"""Runs real training loops on a GPU, races the set-ups that users run and torch's checkpoint, and runs the CUDA tests.

It needs no network. Each part has its own time limit, and can be run alone.
"""

import argparse
import faulthandler
import functools
import gc
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import psutil
import torch
import transformers

from benchmarks.gpu import dry_run, long_context, loops, races, setups, workloads
from benchmarks.gpu.report import Report
from benchmarks.gpu.rows import Row, note_failure

ROOT = Path(__file__).parents[2]
_LAST_RACE_SECONDS = 30  # the last race is to end this long before the limit


def new_report(part: str, options: argparse.Namespace) -> Report:
    machine = {
        "part": part,
        "device": "CPU" if options.device == "cpu" else torch.cuda.get_device_name(),
        "torch": str(torch.__version__),
        "transformers": transformers.__version__,
        "size": "cut" if options.cut else "full",
    }
    return Report(options.output / part, machine)


def report_all(part: str, rows: Iterable[Row], options: argparse.Namespace) -> bool:
    report = new_report(part, options)
    for row in rows:
        report.add([row])
    return not any(row.has_failed for row in report.rows)


def run_loops(part: str, options: argparse.Namespace, deadline: float) -> bool:
    """True if every loop has ended."""
    names = [name for name in loops.PARTS[part] if name in (options.loops or loops.LOOPS)]
    return report_all(part, loops.rows(names, options.size, options.device, deadline), options)


def run_setups(part: str, options: argparse.Namespace, deadline: float) -> bool:
    """True if every set-up that is installed has run, and ours within its plan's budget."""
    return report_all(part, setups.rows(part, options.size, options.device, options.rounds, deadline), options)


def run_races(options: argparse.Namespace, deadline: float) -> bool:
    """True if every race has run, and ours within the peer's peak."""
    faulthandler.dump_traceback_later(max(deadline - time.monotonic(), 1), exit=True)  # even from inside a kernel
    device, size, names = options.device, options.size, options.workloads or workloads.WORKLOADS
    report = new_report("races", options)
    for index, name in enumerate(names):
        now = time.monotonic()
        own_deadline = now + (deadline - _LAST_RACE_SECONDS - now) / (len(names) - index)
        try:
            original = workloads.build(name, size, device)
            for rows in dry_run.rows(name, size, original, device):
                report.add(rows)
            for rows in long_context.rows(original, device) if name == long_context.WORKLOAD else ():
                report.add(rows)
            for rows in races.Races(name, original, device, options.rounds).rows(own_deadline):
                report.add(rows)
        except Exception as error:  # the other workloads may still run
            note_failure(row := Row(name, "", ""), error)
            report.add([row])
        original = None
        races.release_memory()
    faulthandler.cancel_dump_traceback_later()
    return not any(row.has_failed for row in report.rows)


def run_tests(options: argparse.Namespace, deadline: float) -> bool:
    """Each test's outcome is printed as it ends, so a run that is cut off still tells."""
    command = [sys.executable, "-m", "pytest", "-m", "cuda", "-v", "--tb=short", "--continue-on-collection-errors"]
    command += [f"--junitxml={options.output.resolve() / 'tests.xml'}", *options.tests]
    try:
        return not subprocess.run(command, cwd=ROOT, timeout=deadline - time.monotonic()).returncode
    except subprocess.TimeoutExpired:
        print(f"\nthe tests did not end within {options.minutes:g} minutes")
        return False


# Those that use new processes come first, while this one holds none of the GPU's memory.
PARTS: dict[str, Callable[[argparse.Namespace, float], bool]] = {
    **{part: functools.partial(run_loops, part) for part in loops.PARTS},
    **{part: functools.partial(run_setups, part) for part in setups.PARTS},
    "races": run_races,
    "tests": run_tests,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=[], help="all, unless a flag below names some")
    parser.add_argument("--loops", nargs="+", choices=loops.LOOPS, help="by default all")
    parser.add_argument("--workloads", nargs="+", choices=workloads.WORKLOADS, help="for the races; by default all")
    parser.add_argument("--tests", nargs="+", default=[], metavar="PATH", help="by default all")
    parser.add_argument("--minutes", type=float, default=9.7, help="the limit of each part")
    parser.add_argument("--rounds", type=int, default=3, help="of timing; the best counts")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--cut", action="store_true", help="tiny models, to check the command itself")
    parser.add_argument("--output", type=Path, default=Path("build/gpu"), help="for each part's figures")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU. `--device cpu --cut` checks the command without one.")
    if options.device == "cpu" and not options.cut:
        parser.error("--device cpu needs --cut: at full size one step takes hours.")
    if options.rounds < 1 or options.minutes <= 0:
        parser.error("--rounds and --minutes must be above zero.")
    os.environ["HF_HUB_OFFLINE"] = "1"  # for the processes that this one starts
    options.size = workloads.CUT if options.cut else workloads.FULL
    narrowed = {part: own.keys() & (options.loops or ()) for part, own in loops.PARTS.items()}
    narrowed |= {"races": options.workloads, "tests": options.tests}
    chosen = [*options.parts, *(part for part, names in narrowed.items() if names)] or PARTS
    options.output.mkdir(parents=True, exist_ok=True)
    start, failed = time.monotonic() - (time.time() - psutil.Process().create_time()), []  # imports count
    for part in (part for part in PARTS if part in chosen):
        if not PARTS[part](options, start + 60 * options.minutes):
            failed.append(part)
        start = time.monotonic()
    if failed:
        raise SystemExit(f"failed: {' and '.join(failed)}")


if __name__ == "__main__":
    gc.freeze()  # the races collect garbage often, and need not go over all that was imported
    try:
        main()
    finally:
        gc.unfreeze()
