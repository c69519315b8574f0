"""Chen et al., "Training Deep Nets with Sublinear Memory Cost" (arXiv 1604.06174), on torch.fx graphs."""

import math
from collections.abc import Sequence

from torch import fx

from ckptwrap.strategies import cuts
from ckptwrap.strategies.fx.node_sizes import MetaInfoProp, require_graph_module
from ckptwrap.strategies.fx.segments import Segment, graph_output, rebuild
from ckptwrap.strategies.fx.writes import Writes

__all__ = ["MetaInfoProp", "chen_greedy", "chen_sqrtn"]

_BUDGETS_TRIED = 6


class _Steps:
    """The nodes that compute something, and what crosses each cut between them."""

    def __init__(self, module: fx.GraphModule) -> None:
        require_graph_module(module)
        if any(isinstance(child, Segment) for child in module.children()):
            raise ValueError("this GraphModule is already cut into segments. Pass the one that it was made from.")
        self.nodes = [node for node in module.graph.nodes if node.op.startswith("call_")]
        self.writes = Writes(module, self.nodes)
        reads = [[source for source in node.all_input_nodes if source.op != "get_attr"] for node in self.nodes]
        self.crossing = cuts.crossing(reads, [[node] for node in self.nodes], graph_output(module).all_input_nodes)
        # A value that is overwritten after the cut must be copied, so it counts twice.
        self.widths = [len(live) + self.writes.overwritten(live, cut) for cut, live in enumerate(self.crossing)]


def chen_sqrtn(gm: fx.GraphModule) -> fx.GraphModule:
    """Cut about every √n nodes, where the fewest values cross, and checkpoint each segment.

    Labels each node of `gm` with `activation_checkpoint`, its segment's index or None. Returns a new GraphModule
    that shares the layers and weights of `gm`, which itself still runs unwrapped.
    """
    steps = _Steps(gm)
    return rebuild(gm, cuts.split_at(steps.nodes, cuts.sqrt_cuts(steps.widths)), steps.writes)


def chen_greedy(gm: fx.GraphModule) -> fx.GraphModule:
    """Like `chen_sqrtn`, but cut by size, as in the paper's Algorithm 3. Run `MetaInfoProp` on `gm` first."""
    steps = _Steps(gm)
    sizes = [_size(node) for node in steps.nodes]
    # A view takes no new memory, but a cut after a view keeps the memory behind it.
    kept = {
        cut: {node: max(_size(node), node.meta.get("result_bytes", 0)) for node in live if node.op.startswith("call_")}
        for cut in cuts.narrow_cuts(steps.widths)
        for live in [steps.crossing[cut]]
    }
    _, at_cuts, largest = _greedy(sizes, kept, 0)
    low = math.sqrt(at_cuts * largest / 2)  # the paper searches from B/√2 to √2·B, which is twice as much
    plans = [_greedy(sizes, kept, low + low * index / (_BUDGETS_TRIED - 1)) for index in range(_BUDGETS_TRIED)]
    chosen, _, _ = min(plans, key=lambda plan: plan[1] + plan[2])
    return rebuild(gm, cuts.split_at(steps.nodes, chosen), steps.writes)


def _greedy(sizes: Sequence[int], kept: dict[int, dict[fx.Node, int]], budget: float) -> tuple[list[int], int, int]:
    """Run the paper's Algorithm 3 on the candidate cuts in `kept` (its C).

    Returns the chosen cuts, the bytes kept at them (x), and the bytes of the largest segment (y).
    """
    chosen: list[int] = []
    held: dict[fx.Node, int] = {}
    total = largest = 0
    for cut, size in enumerate(sizes, 1):
        total += size
        largest = max(largest, total)
        if cut in kept and total > budget:
            chosen.append(cut)
            held.update(kept[cut])
            total = 0
    return chosen, sum(held.values()), largest


def _size(node: fx.Node) -> int:
    size = getattr(node, "activation_size", node.meta.get("activation_size"))
    if size is None:
        raise ValueError(f"node '{node.name}' has no activation_size. Run MetaInfoProp(gm).run(*sample) first.")
    return size
