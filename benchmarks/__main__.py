"""Memory against time and against replayed FLOPs, for `fit` and for each peer, interleaved in one run."""

import argparse
import json
import time
from pathlib import Path
from statistics import mean, median

import torch

import ckptwrap
from benchmarks import peers, workloads, yardstick
from benchmarks.figures import added, draw
from benchmarks.rivals import Bench, restart_with_steady_malloc, seconds

QUICK = ("t5_small:2", "vit_base:4")
HALF, THREE_QUARTERS = "half of the blocks", "three quarters"
CONTROL = "unwrapped, timed again"  # how far it is from "unwrapped" is the noise
COMPILE_BUDGETS = (1.0, 0.5, 0.2)


def measure(bench: Bench, options: argparse.Namespace) -> list[dict]:
    """One row per way of running. `against` names the row that is its unwrapped baseline."""
    rows, steps = [], {}

    def add(name: str, family: str, workload: workloads.Workload, *, timed: bool = True, **more: object) -> dict:
        row = {"workload": bench.name, "depth": bench.depth, "name": name, "family": family, "against": "unwrapped"}
        row |= {
            "peak_bytes": yardstick.peak_bytes(workload.model, workload.step),
            "flops": None,
            "seconds": None,
        } | more
        if family != "torch.compile":  # a counter makes the compiler step aside
            row["flops"] = yardstick.flops(workload.step)
        if timed:
            steps[name] = workload.step
        rows.append(row)
        return row

    for name in ("unwrapped", *options.peers):
        if name == "torch.compile":
            for share in COMPILE_BUDGETS[: 2 if options.quick else None]:
                add(f"torch.compile {share}", name, bench.compiled(share, options.backend), against="torch.compile 1.0")
            continue
        timed = name == "unwrapped" or options.timed is None or name in options.timed
        try:
            peer = add(name, "fairscale" if name == "fairscale" else "torch", bench.peer(name), timed=timed)
        except RuntimeError as error:
            print(f"{bench.name}: {name} fails: {str(error).splitlines()[0]}")
            continue
        if name in ("unwrapped", "fairscale"):
            continue
        for minimize in options.minimize if name in (HALF, THREE_QUARTERS) else options.minimize[:1]:
            if minimize == "time" and not timed:
                continue
            workload, start = bench.fresh(), time.perf_counter()
            try:
                plan = ckptwrap.fit(
                    workload.model, workload.step, peer["peak_bytes"], minimize=minimize, progress=False
                )
            except ckptwrap.BudgetError as error:
                print(f"{bench.name}: fit fails at the peak of {name}: {error}")
                continue
            planning = {"planning_seconds": time.perf_counter() - start, "peer": name, "predicted": plan.slowdown}
            add(f"fit ({minimize}) at {name}", f"fit ({minimize})", workload, timed=minimize == "time", **planning)
    rows.append(rows[0] | {"name": CONTROL, "family": "control"})
    steps[CONTROL] = steps["unwrapped"]
    samples = [seconds(steps, 0, bench.device) for _ in range(options.rounds + 1 if options.rounds else 0)]
    for row in rows:
        own = [sample[row["name"]] for sample in samples if row["name"] in sample]
        row |= {"seconds": min(own, default=None), "median_seconds": median(own) if own else None, "samples": own}
    return rows


def report(rows: list[dict]) -> None:
    for row in rows:
        figures = [added(row, rows, figure) for figure in ("peak_bytes", "seconds", "median_seconds", "flops")]
        slower, typical, replayed = ("" if figure is None else f"{figure:+.1%}" for figure in figures[1:])
        planning = f"planned in {row['planning_seconds']:.1f} s" if "peer" in row else ""
        step = f"step {row['seconds']:.3g} s" if row["name"] == row["against"] and row["seconds"] else ""
        print(
            f"{row['workload']:13}{row['name']:40}{row['peak_bytes'] / 2**20:7.0f} MiB {1 + figures[0]:6.3f}"
            f"  time {slower:>7} (median {typical:>7})  FLOPs {replayed:>7}  {planning}{step}",
            flush=True,
        )


def summarise(rows: list[dict]) -> None:
    by_name = {(row["workload"], row["name"]): row for row in rows}
    for family, peer, figure in (
        ("time", HALF, "seconds"),
        ("time", HALF, "median_seconds"),
        ("flops", HALF, "flops"),
        ("flops", THREE_QUARTERS, "flops"),
    ):
        ours = [row for row in rows if row["name"] == f"fit ({family}) at {peer}" and row["workload"] != "resnet50"]
        pairs = [(added(row, rows, figure), added(by_name[row["workload"], peer], rows, figure)) for row in ours]
        pairs = [(own, theirs) for own, theirs in pairs if own is not None and theirs is not None]
        if any(theirs <= 0 for _, theirs in pairs):
            print(f"added {figure} over that of '{peer}': lost in noise; use more rounds or deeper models")
        elif ratios := [own / theirs for own, theirs in pairs]:
            print(f"added {figure} over that of '{peer}', mean of {len(ratios)} transformers: {mean(ratios):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"NAME or NAME:DEPTH, of {', '.join(workloads.WORKLOADS)}")
    parser.add_argument("--quick", action="store_true", help="fewer and shallower workloads: about ten minutes")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--scale", type=int, default=1, help="multiplies every batch")
    parser.add_argument("--bf16", action="store_true", help="run under autocast")
    parser.add_argument("--rounds", type=int, help="of timing; 0 measures only peaks and FLOPs")
    parser.add_argument("--peers", nargs="+", default=[*list(peers.PEERS)[1:], "fairscale", "torch.compile"])
    parser.add_argument("--timed", nargs="+", help="the torch peers that are also timed; by default all")
    parser.add_argument("--minimize", nargs="+", default=["time", "flops"], choices=["time", "flops"])
    parser.add_argument("--backend", help="of torch.compile: inductor, or aot_eager with --quick")
    parser.add_argument("--output", type=Path, default=Path("build/benchmark"), help="gets .json and .png added")
    options = parser.parse_args()
    restart_with_steady_malloc()
    options.backend = options.backend or ("aot_eager" if options.quick else "inductor")
    options.rounds = (2 if options.quick else 5) if options.rounds is None else options.rounds
    chosen = options.workloads or (QUICK if options.quick else workloads.WORKLOADS)
    options.output.parent.mkdir(parents=True, exist_ok=True)
    rows: list[dict] = []
    for name, _, depth in (choice.partition(":") for choice in chosen):
        bench = Bench(name, int(depth) if depth else None, options.device, options.scale, options.bf16)
        report(measured := measure(bench, options))
        rows += measured
        options.output.with_suffix(".json").write_text(json.dumps(rows, indent=1))
    summarise(rows)
    draw(rows, options.output.with_suffix(".png"))


if __name__ == "__main__":
    main()
