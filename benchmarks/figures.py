"""The benchmark's rows as shares of their baselines, and as a plot."""

from pathlib import Path

from matplotlib.figure import Figure

STYLES = {
    "fit (time)": {"color": "#1f77b4", "marker": "o", "linestyle": "-"},
    "fit (flops)": {"color": "#17becf", "marker": "D", "linestyle": "", "markersize": 4},
    "torch": {"color": "#d62728", "marker": "s", "linestyle": ""},
    "fairscale": {"color": "#7f7f7f", "marker": "x", "linestyle": ""},
    "torch.compile": {"color": "#ff7f0e", "marker": "^", "linestyle": ""},
}


def added(row: dict, rows: list[dict], figure: str) -> float | None:
    """As a share of the baseline's."""
    base = next(other for other in rows if (other["workload"], other["name"]) == (row["workload"], row["against"]))
    return None if row[figure] is None or base[figure] is None else row[figure] / base[figure] - 1


def draw(rows: list[dict], path: Path) -> None:
    names = list(dict.fromkeys((row["workload"], row["depth"]) for row in rows))
    figure = Figure(figsize=(max(2.6 * len(names), 7), 5.4), layout="constrained")
    grid, legend = figure.subplots(2, len(names), squeeze=False, sharex="col", sharey="row"), {}
    for column, (name, depth) in enumerate(names):
        grid[0, column].set_title(name + (f", depth {depth}" if depth else ""), fontsize=10)
        grid[1, column].set_xlabel("peak / unwrapped")
        for axes, measure in zip(grid[:, column], ("seconds", "flops")):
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
