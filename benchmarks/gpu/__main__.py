"""Races `fit`, the wrapper and `keep` against torch's checkpointing on a GPU, or runs the CUDA tests. No network."""

import argparse
import faulthandler
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch
import transformers

from benchmarks.gpu import dry_run, long_context, races, workloads
from benchmarks.gpu.report import Report

ROOT = Path(__file__).parents[2]
_LAST_RACE_SECONDS = 30  # the last race is to end this long before the limit


def run_races(options: argparse.Namespace, deadline: float) -> bool:
    """True if every race has run, and ours within the peer's peak."""
    faulthandler.dump_traceback_later(max(deadline - time.monotonic(), 1), exit=True)  # even from inside a kernel
    device, size = options.device, workloads.CUT if options.cut else workloads.FULL
    machine = {
        "device": "CPU" if device == "cpu" else torch.cuda.get_device_name(),
        "torch": str(torch.__version__),
        "transformers": transformers.__version__,
        "size": "cut" if options.cut else "full",
    }
    report = Report(options.output / "races", machine)
    for index, name in enumerate(options.workloads):
        now = time.monotonic()
        own_deadline = now + (deadline - _LAST_RACE_SECONDS - now) / (len(options.workloads) - index)
        try:
            original = workloads.build(name, size, device)
            for rows in dry_run.rows(name, size, original, device):
                report.add(rows)
            for rows in long_context.rows(original, device) if name == long_context.WORKLOAD else ():
                report.add(rows)
            for rows in races.Races(name, original, device, options.rounds).rows(own_deadline):
                report.add(rows)
        except Exception as error:  # the other workloads may still run
            races.note_failure(row := races.Row(name, "", ""), error)
            report.add([row])
        original = None
        races.release_memory()
    faulthandler.cancel_dump_traceback_later()
    return not any(row.has_failed for row in report.rows)


def run_tests(options: argparse.Namespace, deadline: float) -> bool:
    """Each test's outcome is printed as it ends, so a run that is cut off still tells."""
    command = [sys.executable, "-m", "pytest", "-m", "cuda", "-v", "--tb=short", "--continue-on-collection-errors"]
    command += [f"--junitxml={options.output.resolve() / 'tests.xml'}", *options.tests]
    environment = {**os.environ, "HF_HUB_OFFLINE": "1"}
    try:
        return not subprocess.run(command, cwd=ROOT, env=environment, timeout=deadline - time.monotonic()).returncode
    except subprocess.TimeoutExpired:
        print(f"\nthe tests did not end within {options.minutes:g} minutes")
        return False


PARTS = {"races": run_races, "tests": run_tests}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=["races"])
    parser.add_argument("--workloads", nargs="+", choices=workloads.WORKLOADS, default=list(workloads.WORKLOADS))
    parser.add_argument("--tests", nargs="+", default=[], metavar="PATH", help="by default all")
    parser.add_argument("--minutes", type=float, default=9.7, help="the limit of each part")
    parser.add_argument("--rounds", type=int, default=3, help="of timing; the best counts")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--cut", action="store_true", help="tiny models, to check the command itself")
    parser.add_argument("--output", type=Path, default=Path("build/gpu"), help="for races.json, races.md, tests.xml")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU. `--device cpu --cut` checks the command without one.")
    if options.device == "cpu" and not options.cut:
        parser.error("--device cpu needs --cut: at full size one step takes hours.")
    if options.rounds < 1 or options.minutes <= 0:
        parser.error("--rounds and --minutes must be above zero.")
    options.output.mkdir(parents=True, exist_ok=True)
    start, failed = time.monotonic() - (time.time() - psutil.Process().create_time()), []  # imports count
    for part in options.parts:
        if not PARTS[part](options, start + 60 * options.minutes):
            failed.append(part)
        start = time.monotonic()
    if failed:
        raise SystemExit(f"failed: {' and '.join(failed)}")


if __name__ == "__main__":
    main()
