"""Memory against time and against replayed FLOPs, for `fit` and for each peer, interleaved in one run."""

import argparse
import json
from pathlib import Path

import torch

from benchmarks import peers, workloads
from benchmarks.comparison import Comparison
from benchmarks.figures import draw, is_over, report, summarise
from benchmarks.rivals import Bench, restart_with_steady_malloc
from benchmarks.timing import TIMINGS

QUICK = ("t5_small:2", "vit_base:3")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"NAME or NAME:DEPTH, of {', '.join(workloads.WORKLOADS)}")
    parser.add_argument("--quick", action="store_true", help="fewer and shallower workloads: about ten minutes")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--scale", type=int, default=1, help="multiplies every batch")
    parser.add_argument("--bf16", action="store_true", help="run under autocast")
    parser.add_argument("--rounds", type=int, help="of timing; 0 measures only peaks and FLOPs")
    parser.add_argument("--peers", nargs="+", default=[*list(peers.PEERS)[1:], "fairscale", "torch.compile"])
    parser.add_argument("--timed", nargs="+", help="the peers that are also timed; by default all")
    parser.add_argument("--timing", choices=TIMINGS, help="how rivals take turns: slices on a CPU, steps on a GPU")
    parser.add_argument("--minimize", nargs="+", default=["time", "flops"], choices=["time", "flops"])
    parser.add_argument("--backend", help="of torch.compile: inductor, or aot_eager with --quick")
    parser.add_argument("--output", type=Path, default=Path("build/benchmark"), help="gets .json and .png added")
    options = parser.parse_args()
    restart_with_steady_malloc()
    options.backend = options.backend or ("aot_eager" if options.quick else "inductor")
    options.timing = options.timing or ("slices" if options.device == "cpu" else "steps")
    if options.timing == "slices" and options.device != "cpu":
        parser.error("--timing slices cannot pause a GPU")
    if options.rounds is None:
        options.rounds = 6 if options.timing == "steps" else 1 if options.quick else 3
    chosen = options.workloads or (QUICK if options.quick else workloads.WORKLOADS)
    options.output.parent.mkdir(parents=True, exist_ok=True)
    rows: list[dict] = []
    failures: list[str] = []
    for name, _, depth in (choice.partition(":") for choice in chosen):
        bench = Bench(name, int(depth) if depth else None, options.device, options.scale, options.bf16)
        comparison = Comparison(bench, options)
        report(measured := comparison.rows())
        rows, failures = rows + measured, failures + comparison.failures
        options.output.with_suffix(".json").write_text(json.dumps({"rows": rows, "failures": failures}, indent=1))
    summarise(rows)
    draw(rows, options.output.with_suffix(".png"))
    failures += [f"{row['workload']}: {row['name']} is over budget" for row in rows if is_over(row, rows)]
    if failures:
        raise SystemExit("\n".join(["failed, and missing from or flattering the means:", *failures]))


if __name__ == "__main__":
    main()
