"""`verify`: the same step with and without checkpointing, compared bit for bit."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ckptwrap import _compat
from ckptwrap.errors import CheckpointError
from ckptwrap.measure.graph import leaves_of
from ckptwrap.measure.sandbox import Gradients, Sandbox, Step, is_distributed, loss_of
from ckptwrap.modules import routing
from ckptwrap.modules.blocks import require_module
from ckptwrap.snapshot.objects import FORWARD_COUNTER

# With a chunked loss or tiles the order of sums changes. Allowed difference as a share of the norm, by precision.
_TOLERANCE = {torch.float16: 5e-3, torch.bfloat16: 4e-2}
_FULL_PRECISION_TOLERANCE = 1e-5
_ROUNDING = 5e-7  # a few of fp32's last bits, as a share of the largest gradient's norm

_UNREPEATABLE = (
    ", but two steps without it differ too. Use the same batch and outside state each time, and on a GPU call "
    "torch.use_deterministic_algorithms(True)"
)


@dataclass(frozen=True)
class Verification:
    """What `verify` found. Truthy if nothing differs."""

    difference: str | None  # the first one, such as "gradient of 'layers.0.weight' differs by up to 0.25"
    compared: int
    exact: bool = True

    def __bool__(self) -> bool:
        return self.difference is None

    def __str__(self) -> str:
        if self.difference is not None:
            return f"with checkpointing, {self.difference}"
        verdict = "are identical" if self.exact else "agree to rounding"
        return f"all {self.compared} outputs, gradients, buffers, counters and generators {verdict}"


def verify(model: nn.Module, step: Step) -> Verification:
    """Run `step` and backward without and with checkpointing, and report the first thing that differs.

    `step()` runs forward and returns the loss. It must use the same batch each time, and the unwrapped step must
    fit in memory. The model is left as it was. Under DDP or FSDP, call it on every rank; each compares its shard.
    If a plan chunks the loss or has tiles, results need only agree to rounding: 1e-5 of their norm in fp32.
    """
    require_module(model, "model")
    sandbox = Sandbox(model, step)
    exact = all(getattr(routing.behaviour_of(module), "exact", True) for module in model.modules())
    observe = functools.partial(_observe, model, sandbox, exact)
    observe(checkpointing=False)  # a sandbox watches its first step, and a few operators then round otherwise
    expected, precisions = observe(checkpointing=False)
    try:
        found, _ = observe(checkpointing=True)
    except CheckpointError as error:
        return Verification(f"the step fails: {error}", 0, exact)
    tolerance = 0.0 if exact else max(_TOLERANCE.get(dtype, _FULL_PRECISION_TOLERANCE) for dtype in precisions)
    # A gradient that cancels to nearly nothing, such as a key's bias, is all rounding.
    norms = [_norm(value) for what, value in expected.items() if what.startswith("gradient") and not exact]
    slack = max(tolerance * 1e-3, _ROUNDING) * max(norms, default=0.0)
    difference = _first_difference(found, expected, tolerance, slack)
    if difference is not None and not is_distributed():  # a step on one rank alone would hang
        del found
        again, _ = observe(checkpointing=False)
        if _first_difference(again, expected, tolerance, slack) is not None:
            difference += _UNREPEATABLE
    return Verification(difference, len(expected), exact)


def _first_difference(found: dict[str, Any], expected: dict[str, Any], tolerance: float, slack: float) -> str | None:
    for what in {**expected, **found}:
        if (how := _difference(found.get(what), expected.get(what), tolerance, slack)) is not None:
            return f"{what} {how}"
    return None


def _observe(
    model: nn.Module, sandbox: Sandbox, exact: bool, *, checkpointing: bool
) -> tuple[dict[str, Any], set[torch.dtype]]:
    """Everything that one step gives, by its description, and the precisions that it computes in."""
    seen: dict[str, Any] = {}
    precisions = {torch.float32, *(parameter.dtype for parameter in model.parameters())}

    def note_precision(module: nn.Module, args: tuple) -> None:
        precisions.update(torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind))

    with ExitStack() as stack:
        for module in model.modules():
            if not getattr(routing.behaviour_of(module), "exact", True):
                stack.callback(module.register_forward_pre_hook(note_precision).remove)
        stack.enter_context(sandbox.trial(gradients=Gradients.FRESH, checkpointing=checkpointing))
        own = {id(parameter) for parameter in model.parameters()}
        outputs: list[dict[str, Tensor | None]] = []
        with ExitStack() as hooks:
            if exact and not isinstance(model, torch.jit.ScriptModule):  # reading lazy logits would compute them
                hooks.enter_context(model.register_forward_hook(lambda _, __, out: outputs.append(_outputs(out, ""))))
            result = sandbox.forward()
        loss = loss_of(result)
        for call, found in enumerate(outputs):
            seen.update({f"output{path}{f' of call {call}' if call else ''}": t for path, t in found.items()})
        if not isinstance(result, Tensor) and exact:
            seen.update({f"output{path} of the step": t for path, t in _outputs(result, "").items()})
        del result
        seen["output (the loss)"] = _copy(loss)
        others = [node.variable for node in leaves_of([loss]) if id(node.variable) not in own]
        others = [leaf for leaf in others if not (isinstance(leaf, nn.Parameter) and sandbox.is_sharded)]
        for leaf in others:
            stack.callback(setattr, leaf, "grad", leaf.grad)
            leaf.grad = None
        loss.backward()
        # Last layer first, which is the order in which backward goes wrong.
        seen.update({f"gradient of '{name}'": _copy(p.grad) for name, p in reversed(list(model.named_parameters()))})
        seen.update({f"gradient of input {index}": _copy(leaf.grad) for index, leaf in enumerate(others)})
        seen.update({f"buffer '{name}'": _copy(buffer) for name, buffer in model.named_buffers()})
        for path, module in model.named_modules():
            counters = {name: value for name, value in vars(module).items() if type(value) is int}
            counters.pop(FORWARD_COUNTER, None)
            seen.update({f"the int '{path}{'.' * bool(path)}{name}'": value for name, value in counters.items()})
        seen.update({f"generator {i}, '{s.name}',": s.read() for i, s in enumerate(sandbox.sources)})
    return seen, precisions


def _outputs(value: Any, path: str) -> dict[str, Tensor | None]:
    """A copy of every tensor in a result, by the path that leads to it."""
    if isinstance(value, Tensor):
        return {} if value.is_meta else {path: _copy(value)}
    parts: list[tuple[str, Any]] = []
    if isinstance(value, Mapping):
        parts = [(f"[{key!r}]", part) for key, part in value.items()]
    elif isinstance(value, (list, tuple)):
        parts = [(f"[{index}]", part) for index, part in enumerate(value)]
    elif is_dataclass(value):
        parts = [(f".{field.name}", getattr(value, field.name, None)) for field in fields(value)]
    return {where: tensor for step, part in parts for where, tensor in _outputs(part, path + step).items()}


def _copy(tensor: Any) -> Tensor | None:
    if tensor is None:
        return None
    local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    if local.is_nested:
        local = torch.cat([row.reshape(-1) for row in local.detach().unbind()])
    return local.detach().to("cpu", copy=True).to_dense().resolve_conj().resolve_neg()


def _norm(value: Tensor | None) -> float:
    return 0.0 if value is None else float(torch.linalg.vector_norm(value.to(torch.complex128)))


def _leaves(state: Any) -> Iterator[Any]:
    for leaf in _compat.tree_leaves(state):
        yield leaf.tobytes() if isinstance(leaf, np.ndarray) else leaf


def _difference(found: Any, expected: Any, tolerance: float, slack: float) -> str | None:
    if (found is None) != (expected is None):
        return "is missing" if found is None else "exists, but does not without it"
    if type(expected) is int and found != expected:
        return f"ends at {found}, not {expected}: a replay counts too. Count in a buffer, or wrap with `keep=()`"
    if not isinstance(expected, Tensor):
        return None if list(_leaves(found)) == list(_leaves(expected)) else "ends in another state"
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return f"is {found.dtype}{list(found.shape)}, not {expected.dtype}{list(expected.shape)}"
    if torch.equal(*(tensor.contiguous().view(-1).view(torch.uint8) for tensor in (found, expected))):
        return None
    gap = found.to(torch.complex128) - expected.to(torch.complex128)
    if tolerance and _norm(gap) <= tolerance * _norm(expected) + slack:
        return None
    return f"differs by up to {float(gap.abs().max()):.3g}"
