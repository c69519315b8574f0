"""`exact=False` on smollm2: its floor, its cost at the all-blocks peak, and the longest sequence that fits 4 GiB."""

import argparse
import functools

import ckptwrap
from benchmarks import peers, workloads, yardstick
from benchmarks.rivals import Bench, restart_with_steady_malloc

BUDGET_BYTES = 4 * 2**30


def floor_bytes(workload: workloads.Workload, exact: bool) -> int:
    try:
        return ckptwrap.fit(workload.model, workload.step, 1024, exact=exact, progress=False).peak_bytes
    except ckptwrap.BudgetError as error:
        return error.floor_bytes


def against_all_blocks(depth: int | None, rounds: int) -> None:
    bench = Bench("smollm2", depth)
    runs = {name: bench.peer(name) for name in ("unwrapped", "all blocks")}
    peak = yardstick.peak_bytes(runs["all blocks"].model, runs["all blocks"].step)
    lowest, _ = bench.fitted(peak // 3, exact=False)
    print(
        f"asked for a third of the all-blocks peak: {yardstick.peak_bytes(lowest.model, lowest.step) / peak:.3f}",
        flush=True,
    )
    runs["fit"], _ = bench.fitted(peak, exact=False)
    print(f"asked for that peak: {yardstick.peak_bytes(runs['fit'].model, runs['fit'].step) / peak:.3f}", flush=True)
    flops = {name: yardstick.flops(run.step) for name, run in runs.items()}
    seconds = yardstick.seconds({name: run.step for name, run in runs.items()}, rounds)
    for what, figures in (("FLOPs", flops), ("time", seconds)):
        ours, theirs = (figures[name] / figures["unwrapped"] - 1 for name in ("fit", "all blocks"))
        print(f"added {what}: {ours:+.1%} against {theirs:+.1%}, a ratio of {ours / theirs:.2f}", flush=True)


def longest_sequences(depth: int | None, lengths: tuple[int, int]) -> None:
    """Peaks grow in a line with the length, so the answer is read off two short runs. A long one takes hours."""

    def of_peer(name: str, length: int) -> int:
        model, step, blocks = workloads.smollm2(depth, length)
        peers.PEERS[name](blocks)
        return yardstick.peak_bytes(model, step)

    measures = {name: functools.partial(of_peer, name) for name in peers.PEERS}
    measures["fit, exact=False"] = lambda length: floor_bytes(workloads.smollm2(depth, length), exact=False)
    for name, measure in measures.items():
        low, high = map(measure, lengths)
        per_token = (high - low) / (lengths[1] - lengths[0])
        longest = lengths[1] + (BUDGET_BYTES - high) / per_token
        print(f"{name:24}{per_token / 1024:6.0f} KiB per token, {longest:7.0f} tokens", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.long_sequences", description=__doc__)
    parser.add_argument("parts", nargs="*", default=["cost", "length"], help="cost, length, or both")
    parser.add_argument("--depth", type=int)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--lengths", type=int, nargs=2, default=(512, 1024))
    options = parser.parse_args()
    restart_with_steady_malloc()
    if "cost" in options.parts:
        against_all_blocks(options.depth, options.rounds)
    if "length" in options.parts:
        longest_sequences(options.depth, options.lengths)


if __name__ == "__main__":
    main()
