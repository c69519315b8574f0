"""The command line: will a model's training step fit, and at what cost?"""

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch

from ckptwrap.cli import loading
from ckptwrap.errors import CheckpointError
from ckptwrap.planning.budget import parse_budget
from ckptwrap.planning.fit import fit
from ckptwrap.planning.profile import profile
from ckptwrap.report.plots import plot

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_SHORT_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


class _Parser(argparse.ArgumentParser):
    """An argument parser whose errors are one line."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"ckptwrap: error: {message}\n")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, not {text!r}")
    return int(text)


def _budget(text: str) -> float | str:
    budget: float | str = text
    with contextlib.suppress(ValueError):
        budget = float(text)
    try:
        parse_budget(budget)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return budget


def _output(text: str) -> Path:
    """Checked now, and not after minutes of planning."""
    if Path(text).is_dir() or not Path(text).parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is not a file in an existing folder")
    return Path(text)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="ckptwrap", description="Will this model's training step fit, and at what cost?")
    add = parser.add_argument
    add("model", help="a Hugging Face name or folder, or file.py:function that returns a model and a step")
    add("--batch-size", type=_positive, metavar="N", help=f"default: {loading.DEFAULT_BATCH_SIZE}")
    add("--length", type=_positive, metavar="N", help=f"tokens (default: {loading.DEFAULT_LENGTH}), or an image's side")
    add("--dtype", type=lambda name: _SHORT_DTYPES.get(name, name), choices=list(_DTYPES), help="default: float32")
    add("--device", help="default: the accelerator, if there is one")
    add("--budget", type=_budget, default="auto", help="above weights and gradients: 6GiB, a share like 0.5, or auto")
    add("--blocks", metavar="GLOB", help="the blocks, by qualified name or class name; by default they are found")
    add("--minimize", choices=("time", "flops"), default="time", help="flops gives the same plan on every run")
    add("--offload", metavar="TIER", help="cpu, disk or a directory")
    add("--inexact", action="store_true", help="allow a chunked loss, which changes rounding")
    add("--save", type=_output, metavar="FILE", help="write the plan, for Plan.load")
    add("--plot", type=_output, metavar="FILE", help="draw the plan (needs matplotlib)")
    add("--json", action="store_true", help="print only JSON: the profile and the plan")
    add("--trust-remote-code", action="store_true", help="let the model's repository run its own code")
    add("--traceback", action="store_true", help="show an error in full")
    return parser


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Also the descriptor, which native libraries write to."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _answer(options: argparse.Namespace, results: dict[str, Any]) -> None:
    model, step = loading.load(
        options.model,
        batch_size=options.batch_size,
        length=options.length,
        dtype=_DTYPES.get(options.dtype),
        device=options.device and torch.device(options.device),
        trust_remote_code=options.trust_remote_code,
    )
    results["profile"] = profile(model, step, blocks=options.blocks)
    results["plan"] = plan = fit(
        model,
        step,
        options.budget,
        blocks=options.blocks,
        minimize=options.minimize,
        offload=options.offload,
        exact=not options.inexact,
        progress=sys.stderr.isatty(),
    )
    if options.save:
        plan.save(options.save)
    if options.plot:
        plot(plan, options.plot)


def _one_line(error: Exception) -> str:
    text = " ".join(str(error).split()).replace("exact=False", "--inexact")
    explained = text and isinstance(error, (CheckpointError, ValueError, OSError, ImportError))
    return text if explained else f"{type(error).__name__}: {text}"


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # its advice is about weights, which are random here
    results: dict[str, Any] = {}
    failure = None
    try:
        with _stdout_to_stderr():  # the model's own code may print
            _answer(options, results)
    except Exception as error:
        if options.traceback:
            raise
        failure = _one_line(error)
    if options.json and failure is None:
        print(json.dumps({name: result.to_dict() for name, result in results.items()}))
    elif results and not options.json:  # where no plan fits, the profile shows why
        print(*results.values(), sep="\n\n", flush=True)
    if failure is not None:
        print(f"ckptwrap: error: {failure}", file=sys.stderr)
    return int(failure is not None)
