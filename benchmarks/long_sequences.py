"""`exact=False` on smollm2: its floor, its cost at the all-blocks peak, and the longest sequence that fits 4 GiB."""

import argparse
import bisect

from benchmarks import peers, workloads, yardstick
from benchmarks.rivals import Bench, restart_with_steady_malloc
from ckptwrap.chunked import Chunking
from ckptwrap.measure.trials import Trials
from ckptwrap.planning.model import costs
from ckptwrap.planning.model.analysis import Analysis
from ckptwrap.planning.model.candidates import candidates_for
from ckptwrap.planning.model.forecast import blend
from ckptwrap.planning.model.tabulation import table_for

BUDGET_BYTES = 4 * 2**30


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


def longest_for_peers(depth: int | None, lengths: tuple[int, int] = (640, 768)) -> None:
    """From these lengths on the peak is at the loss and grows in a line, so two short runs give the answer."""
    for name, apply in peers.PEERS.items():
        peaks = []
        for length in lengths:
            model, step, blocks = workloads.smollm2(depth, length)
            apply(blocks)
            peaks.append(yardstick.peak_bytes(model, step))
        per_token = (peaks[1] - peaks[0]) / (lengths[1] - lengths[0])
        print(f"{name:24}{lengths[1] + (BUDGET_BYTES - peaks[1]) / per_token:7.0f} tokens", flush=True)


def longest_for_fit(depth: int | None, lengths: tuple[int, int] = (1024, 2048)) -> None:
    """A step of that length takes a CPU an hour, and the peak moves on the strategy there.

    So each entry of the planner's table, rather than the peak, is extended in a line from two traces.
    """
    traces = []
    for length in lengths:
        model, step, _ = workloads.smollm2(depth, length)
        traces.append(Analysis(Trials(model, step, None).trace(Chunking(("lm_head",)))[0]))
    candidates = candidates_for(traces[1].trace, [costs.FLOPS.of_operator, costs.bytes_moved])
    short, long = (table_for(analysis.trace, candidates, analysis.baseline) for analysis in traces)

    def floor_at(length: int) -> int:
        share = (length - lengths[0]) / (lengths[1] - lengths[0])
        return blend(short, 1 - share, long, share).floor_bytes()

    print(f"{'fit, exact=False':24}{bisect.bisect(range(2**20), BUDGET_BYTES, key=floor_at) - 1:7} tokens", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.long_sequences", description=__doc__)
    parser.add_argument("parts", nargs="*", default=["cost", "length"], help="cost, length, or both")
    parser.add_argument("--depth", type=int)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    restart_with_steady_malloc()
    if "cost" in options.parts:
        against_all_blocks(options.depth, options.rounds)
    if "length" in options.parts:
        longest_for_peers(options.depth)
        longest_for_fit(options.depth)


if __name__ == "__main__":
    main()
