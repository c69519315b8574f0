"""Rebuilds a graph so that each segment is one call of a checkpointed submodule.

A segment owns nothing. Its layers and weights stay where they were and are handed to it, which keeps the
`state_dict` keys. Generated code that called `checkpoint` itself would not do: unpickling traces through it.
"""

from argparse import Namespace  # torch.compile cannot make a SimpleNamespace
from typing import Any

from torch import fx, nn

from ckptwrap import _compat
from ckptwrap._pickling import pickled_as
from ckptwrap.block_strategy import BlockStrategy
from ckptwrap.strategies.fx.node_sizes import label
from ckptwrap.strategies.fx.writes import Writes
from ckptwrap.wrapper import Wrapper, wrap

LABEL = "activation_checkpoint"


@pickled_as("segment")
class Segment(nn.Module):
    """What the rebuilt graph calls for one segment, with the layers and weights that it uses."""

    def __init__(self, region: "SegmentRegion") -> None:
        super().__init__()
        self.region = region

    def forward(self, state: tuple, *inputs: Any) -> tuple:
        # Inside an object, a buffer is state that the replay gets a copy of. A bare buffer would be an input.
        return self.region(Namespace(state=state), *inputs)


@pickled_as("segment region")
class SegmentRegion(nn.Module):
    """Holds a segment's graph and is wrapped in its place, since `recompile` rewrites a GraphModule's class."""

    def __init__(self, body: fx.GraphModule) -> None:
        super().__init__()
        self.body = body

    def forward(self, held: Namespace, *inputs: Any) -> tuple:
        return self.body(*held.state, *inputs)


def rebuild(module: fx.GraphModule, segments: list[list[fx.Node]], writes: Writes) -> fx.GraphModule:
    """Label the nodes of `module`, and return a module that shares its layers and checkpoints `segments`."""
    rebuilt, graph = _shell_of(module), fx.Graph()
    _compat.copy_calling_convention(module.graph, graph)
    copies: dict[fx.Node, fx.Node] = {}

    def copy_of(node: fx.Node) -> fx.Node:
        if node not in copies:
            copies[node] = graph.node_copy(node, copy_of)
            label(copies[node], LABEL, None)
        return copies[node]

    for node in module.graph.nodes:
        label(node, LABEL, None)
        if node.op == "placeholder":
            copy_of(node)
    start = 0
    for index, nodes in enumerate(segments):
        inside = set(nodes)
        read = list(dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source not in inside))
        inputs = [source for source in read if source.op != "get_attr"]
        if writes.overwritten(read, start) > 1:  # their copies would no longer share memory in a replay
            for node in nodes:
                copy_of(node)
        else:
            for node in nodes:
                label(node, LABEL, index)
            results = [node for node in nodes if not inside.issuperset(node.users)]
            body, targets = _body(nodes, read, inputs, results)
            name, region = f"checkpoint_segment_{index}", SegmentRegion(body)
            wrap(region, Wrapper(BlockStrategy(copy_inputs=bool(writes.overwritten(inputs, start))), name))
            rebuilt.add_module(name, Segment(region).train(module.training))
            call = graph.call_module(name, (tuple(map(graph.get_attr, targets)), *map(copy_of, inputs)))
            label(call, LABEL, index)
            copies.update({node: fx.Proxy(call)[position].node for position, node in enumerate(results)})  # type: ignore[index]
        start += len(nodes)
    copy_of(graph_output(module))
    for node in graph.nodes:
        label(node, LABEL, node.meta.get(LABEL))
    rebuilt.graph = graph
    return rebuilt


def graph_output(module: fx.GraphModule) -> fx.Node:
    return next(node for node in reversed(module.graph.nodes) if node.op == "output")


def _body(
    nodes: list[fx.Node], read: list[fx.Node], inputs: list[fx.Node], results: list[fx.Node]
) -> tuple[fx.GraphModule, list[str]]:
    """A function of the attributes that `nodes` use and then of `inputs`, and the names of those attributes."""
    graph = fx.Graph()
    targets = dict.fromkeys(str(node.target) for node in (*read, *nodes) if node.op in ("get_attr", "call_module"))
    state = {target: graph.placeholder(f"state_{index}") for index, target in enumerate(targets)}
    copies = {node: graph.placeholder(f"value_{index}") for index, node in enumerate(inputs)}
    copies.update({node: state[str(node.target)] for node in read if node.op == "get_attr"})
    for node in nodes:
        copies[node] = copy = graph.node_copy(node, copies.__getitem__)
        label(copy, LABEL, node.meta[LABEL])
        if node.op == "call_module":
            copy.op, copy.target, copy.args = "call_method", "__call__", (state[str(node.target)], *copy.args)
    graph.output(tuple(copies[node] for node in results))
    return fx.GraphModule({}, graph), list(targets)


def _shell_of(module: fx.GraphModule) -> fx.GraphModule:
    """A GraphModule with the layers and weights of `module`, and an empty graph.

    GraphModule's own constructor would drop what the graph does not use, and reorder the rest.
    """
    shell = fx.GraphModule({}, fx.Graph(), type(module).__name__)
    shell.training = module.training
    persistent = module.state_dict(keep_vars=True)
    for name, child in module.named_modules(remove_duplicate=False):
        if name and "." not in name:
            shell.add_module(name, child)
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        shell.register_parameter(name, parameter)
    for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
        shell.register_buffer(name, buffer, persistent=name in persistent)
    for node in module.graph.find_nodes(op="get_attr"):
        if not hasattr(shell, name := node.target.partition(".")[0]):
            setattr(shell, name, getattr(module, name))
    return shell
