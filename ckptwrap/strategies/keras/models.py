"""Chooses what to checkpoint in a Keras model: runs of its graph's nodes, or the calls of its blocks."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import keras

from ckptwrap.modules.blocks import suggest
from ckptwrap.strategies import cuts
from ckptwrap.strategies.keras import private
from ckptwrap.strategies.keras.checkpointed import checkpointed
from ckptwrap.strategies.keras.keras_call import is_active

Run = tuple[list, bool]  # nodes, and whether they are checkpointed


def leaf_names(model: Any) -> list[str]:
    _require_built(model)
    return [name for name, layer in _named_layers(model) if not private.sublayers(layer)]


def apply(model: Any, names: list[str] | None, interval: int | None) -> None:
    """Checkpoint the layers in `names`, else one unit in every `interval`, else runs of √n."""
    _require_built(model)
    if (backend := keras.backend.backend()) not in ("tensorflow", "torch"):
        raise ValueError(f"Keras's {backend} back end is not supported, only tensorflow and torch.")
    graphs, blocks = _choose(model, interval) if names is None else _named(model, names)
    chosen = [node.operation for _, runs in graphs for nodes, wrapped in runs if wrapped for node in nodes]
    for layer in _within([*chosen, *blocks]):
        _require_replayable(layer)

    for layer in private.layers_within(model):
        for owner, name in ((layer, "call"), (private.graph_of(layer), private.GRAPH_RUNNER)):
            if owner is not None and hasattr(patch := vars(owner).get(name), "ckptwrap_replaced"):
                del vars(owner)[name]
                vars(owner).update(patch.ckptwrap_replaced)
    for graph, runs in graphs:
        _patch(graph, private.GRAPH_RUNNER, _GraphRunner(graph, runs))
    for block in _distinct(blocks):
        _patch(block, "call", functools.partial(_call_block, block))
    if getattr(model, "train_function", None) is not None:
        model.make_train_function(force=True)  # the old function may have been traced


def _patch(owner: Any, name: str, through: Any) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return through(original, args, kwargs) if is_active() else original(*args, **kwargs)

    vars(patched)["ckptwrap_replaced"] = {name: original} if name in vars(owner) else {}
    vars(owner)[name] = patched  # past Keras's tracking of attributes


def _call_block(block: Any, call: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    name = f"'{block.name}' ({type(block).__name__})"
    return checkpointed(name, _within([block]), lambda both: call(*both[0], **both[1]), (args, kwargs))


class _GraphRunner:
    """Runs a functional model's graph in place of Keras's loop, which holds every result until the end."""

    def __init__(self, graph: Any, runs: list[Run]) -> None:
        self._graph, self._runs = graph, runs
        crossing = _crossing(graph, [node for nodes, _ in runs for node in nodes])
        self._live = [set(map(id, crossing[cut])) for cut in itertools.accumulate(len(nodes) for nodes, _ in runs)]

    def __call__(self, original: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if len(args) > 1 or kwargs:  # Keras is tracing the graph with functions of its own
            return original(*args, **kwargs)
        values = dict(zip(map(id, self._graph.inputs), keras.tree.flatten(args[0])))
        for (nodes, wrapped), live in zip(self._runs, self._live):
            read = list(dict.fromkeys(id(t) for node in nodes for t in node.input_tensors if id(t) in values))
            made = [id(tensor) for node in nodes for tensor in node.outputs if id(tensor) in live]
            function, inputs = functools.partial(_run_nodes, nodes, read, made), [values[key] for key in read]
            if wrapped:
                name = f"the run from '{nodes[0].operation.name}' to '{nodes[-1].operation.name}'"
                function = functools.partial(checkpointed, name, _within([node.operation for node in nodes]), function)
            values.update(zip(made, function(inputs)))
            values = {key: value for key, value in values.items() if key in live}
        return private.pack_outputs(self._graph, [values[id(tensor)] for tensor in self._graph.outputs])


def _run_nodes(nodes: list, read: list[int], made: list[int], inputs: list) -> list:
    values = dict(zip(read, inputs))
    last_reader = {id(tensor): node for node in nodes for tensor in node.input_tensors}
    for node in nodes:
        args, kwargs = node.arguments.fill_in(values)
        values = {key: value for key, value in values.items() if last_reader.get(key) is not node or key in made}
        values.update(zip(map(id, node.outputs), keras.tree.flatten(node.operation(*args, **kwargs))))
    return [values[key] for key in made]


def _crossing(graph: Any, nodes: list) -> list[list]:
    return cuts.crossing([node.input_tensors for node in nodes], [node.outputs for node in nodes], graph.outputs)


def _choose(model: Any, interval: int | None) -> tuple[list[tuple[Any, list[Run]]], list]:
    """Choose what to checkpoint. Returns the graphs, each with its runs of nodes, and the blocks to wrap whole."""
    parts = private.sublayers(model)
    blocks = [part for part in parts if private.sublayers(part)]
    sizes = [len(private.layers_within(block)) for block in blocks]
    # One region around most of a model, such as its backbone, would need all the memory back at once.
    if blocks and 2 * max(sizes) > len(private.layers_within(model)):
        largest = blocks[sizes.index(max(sizes))]
        if private.graph_of(largest) is not None or any(map(private.sublayers, private.sublayers(largest))):
            return _choose(largest, interval)
    graph = private.graph_of(model)
    if graph is None and not blocks:
        raise ValueError(
            f"'{model.name}' ({type(model).__name__}) calls single layers from its own `call`, and wrapping those "
            "saves nothing. Group them in keras.Sequential blocks, or build it as a Functional model."
        )
    if graph is None or (interval is not None and 2 * len(blocks) >= len(parts) > 0):
        return [], blocks[:: interval or 1]
    nodes = private.nodes_of(graph)
    runs = cuts.split_at(nodes, cuts.sqrt_cuts(list(map(len, _crossing(graph, nodes)))))
    return [(graph, [(run, index % (interval or 1) == 0) for index, run in enumerate(runs)])], []


def _named(model: Any, names: list[str]) -> tuple[list[tuple[Any, list[Run]]], list]:
    """The graphs and blocks that checkpoint the layers in `names`. Neighbouring leaves in a graph form one run."""
    known = dict(_named_layers(model))
    for name in names:
        if name not in known:
            raise ValueError(f"'{model.name}' has no layer {name!r}.{suggest(name, known)}")
    layers = [known[name] for name in names]
    if (graph := private.graph_of(model)) is None:
        return [], layers
    nodes = private.nodes_of(graph)
    leaves = {id(layer) for layer in layers if not private.sublayers(layer)} & {id(node.operation) for node in nodes}
    runs = [(list(run), named) for named, run in itertools.groupby(nodes, lambda node: id(node.operation) in leaves)]
    return [(graph, runs)] if leaves else [], [layer for layer in layers if id(layer) not in leaves]


def _named_layers(layer: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for part in private.sublayers(layer):
        yield prefix + part.name, part
        yield from _named_layers(part, f"{prefix}{part.name}/")


def _distinct(layers: Any) -> list:
    return list({id(layer): layer for layer in layers}.values())


def _within(operations: list) -> list:
    return _distinct(layer for operation in operations for layer in private.layers_within(operation))


def _require_built(model: Any) -> None:
    if not model.built:
        raise ValueError(f"'{model.name}' ({type(model).__name__}) is not built. Call it once on a sample first.")


def _require_replayable(layer: Any) -> None:
    name = f"'{layer.name}' ({type(layer).__name__})"
    if private.is_unbuilt(layer):
        raise ValueError(f"{name} is not built. Call the model once on a sample first.")
    if private.uses_remat(layer):
        raise ValueError(f"{name} was made in a keras.RematScope, whose replay is not exact. Build it outside one.")
    if isinstance(layer, keras.layers.SpectralNormalization):
        raise ValueError(f"{name} overwrites a trainable weight in forward. Leave it out with checkpoint_layers.")
