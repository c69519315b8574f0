"""torch.compile, torch.export and torch.fx."""

import copy
import functools
import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import fx

from ckptwrap._compat.binding import exists, private

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

_FRAMES = "torch._C:_dynamo.eval_frame"
# Without these the public `torch.compiler.disable` is used, which imports the compiler and costs time on every call.
_CAN_SKIP_FRAMES = exists(
    "torch:_disable_dynamo",
    *(f"{_FRAMES}.{name}" for name in ("_FrameExecStrategy", "_FrameAction.SKIP", "set_code_exec_strategy")),
    f"{_FRAMES}.get_eval_frame_callback",
)
_compiler_callback = private(f"{_FRAMES}.get_eval_frame_callback")  # None unless `torch.compile` is watching frames


def is_exporting() -> bool:
    """While torch 2.11 compiles, its public function says yes whether or not this is an export."""
    return getattr(torch.compiler, "_is_exporting_flag", True) and torch.compiler.is_exporting()


def never_compiled(function: Any) -> Any:
    """Like `torch.compiler.disable`, but it imports the compiler only if that is at work."""
    if not _CAN_SKIP_FRAMES:
        return torch.compiler.disable(function)
    disabled = torch._disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or _compiler_callback() is not None:
            return disabled(*args, **kwargs)
        return function(*args, **kwargs)

    return skipped_by_compiler(call)


def skipped_by_compiler(function: FunctionT) -> FunctionT:
    """Keep `torch.compile` out of a hook, and of the functions defined in it, at no cost per call.

    Hooks also fire inside compiled submodules, where a traced one would read tensor versions wrongly.
    """
    if not _CAN_SKIP_FRAMES:
        return torch.compiler.disable(function)
    frames = private(_FRAMES)
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for code in (function.__code__, *function.__code__.co_consts):
        if isinstance(code, types.CodeType):
            frames.set_code_exec_strategy(code, skip)
    return function


def fake_tensor_mode(**options: Any) -> Any:
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(**options)


def copy_calling_convention(source: fx.Graph, target: fx.Graph) -> None:
    """A graph traced with nested arguments flattens them in its generated code."""
    target.set_codegen(copy.deepcopy(source._codegen))
