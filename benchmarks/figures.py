"""The benchmark's rows as shares of their baselines, in a table and as a plot."""

from pathlib import Path
from statistics import mean

from matplotlib.figure import Figure

from benchmarks.peers import HALF, THREE_QUARTERS

STYLES = {
    "fit (time)": {"color": "#1f77b4", "marker": "o", "linestyle": "-"},
    "fit (flops)": {"color": "#17becf", "marker": "D", "linestyle": "", "markersize": 4},
    "torch": {"color": "#d62728", "marker": "s", "linestyle": ""},
    "fairscale": {"color": "#7f7f7f", "marker": "x", "linestyle": ""},
    "torch.compile": {"color": "#ff7f0e", "marker": "^", "linestyle": ""},
}


def added(row: dict, rows: list[dict], figure: str) -> float | None:
    """As a share of the baseline's."""
    base = _row(rows, row["workload"], row["against"])
    return None if row.get(figure) is None or base.get(figure) is None else row[figure] / base[figure] - 1


def _row(rows: list[dict], workload: str, name: str) -> dict:
    return next(row for row in rows if (row["workload"], row["name"]) == (workload, name))


def is_over(row: dict, rows: list[dict]) -> bool:
    return "peer" in row and row["peak_bytes"] > _row(rows, row["workload"], row["peer"])["peak_bytes"]


def report(rows: list[dict]) -> None:
    for row in rows:
        peak, *costs = (added(row, rows, figure) for figure in ("peak_bytes", "slowdown", "flops"))
        slower, replayed = ("" if cost is None else f"{cost:+.1%}" for cost in costs)
        note = f"step {row['seconds']:.3g} s" if "seconds" in row else ""
        if "peer" in row:
            note = f"predicted {row['predicted'] - 1:+.1%}, planned in {row['planning_seconds']:.1f} s"
            note += ", OVER BUDGET" * is_over(row, rows)
        print(
            f"{row['workload']:13}{row['name']:38}{row['peak_bytes'] / 2**20:6.0f} MiB {1 + peak:6.3f}"
            f"  time {slower:>7}  FLOPs {replayed:>7}  {note}",
            flush=True,
        )


def summarise(rows: list[dict]) -> None:
    for minimize, peer, figure in (
        ("time", HALF, "slowdown"),
        ("flops", HALF, "flops"),
        ("flops", THREE_QUARTERS, "flops"),
    ):
        ours = [row for row in rows if row["name"] == f"fit ({minimize}) at {peer}" and row["workload"] != "resnet50"]
        pairs = [(added(row, rows, figure), added(_row(rows, row["workload"], peer), rows, figure)) for row in ours]
        pairs = [(own, theirs) for own, theirs in pairs if own is not None and theirs is not None]
        if any(theirs <= 0 for _, theirs in pairs):
            print(f"added {minimize} over that of '{peer}': lost in noise; use more rounds or deeper models")
        elif ratios := [own / theirs for own, theirs in pairs]:
            print(f"added {minimize} over that of '{peer}', mean of {len(ratios)} transformers: {mean(ratios):.2f}")


def draw(rows: list[dict], path: Path) -> None:
    names = list(dict.fromkeys((row["workload"], row["depth"]) for row in rows))
    figure = Figure(figsize=(max(2.6 * len(names), 7), 5.4), layout="constrained")
    grid, legend = figure.subplots(2, len(names), squeeze=False, sharex="col", sharey="row"), {}
    for column, (name, depth) in enumerate(names):
        grid[0, column].set_title(name + (f", depth {depth}" if depth else ""), fontsize=10)
        grid[1, column].set_xlabel("peak / unwrapped")
        for axes, measure in zip(grid[:, column], ("slowdown", "flops")):
            for family, style in STYLES.items():
                own = [row for row in rows if (row["workload"], row["family"]) == (name, family)]
                shares = [(added(row, rows, "peak_bytes"), added(row, rows, measure)) for row in own]
                if points := sorted((1 + peak, 100 * cost) for peak, cost in shares if cost is not None):
                    label = "torch.utils.checkpoint" if family == "torch" else family
                    (legend[label],) = axes.plot(*zip(*points), **style)
            axes.grid(alpha=0.3)
    grid[0, 0].set_ylabel("added step time, %")
    grid[1, 0].set_ylabel("replayed FLOPs, %")
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=len(legend), frameon=False)
    figure.savefig(path, dpi=110)
