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

from ckptwrap.cli import dry_run, loading
from ckptwrap.errors import CheckpointError
from ckptwrap.planning import printing
from ckptwrap.planning.budget import parse_budget
from ckptwrap.planning.dry.adapters import QUANTIZERS
from ckptwrap.planning.dry.options import Device
from ckptwrap.planning.dry.resident import OPTIMIZERS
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


def _gpu(text: str) -> str:
    try:
        Device.named(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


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
    add("--json", action="store_true", help="print only JSON: the profile and the plan, or the estimate")
    add("--trust-remote-code", action="store_true", help="let the model's repository run its own code")
    add("--traceback", action="store_true", help="show an error in full")
    add = parser.add_argument_group("dry runs", "Nothing takes memory. Each of these implies --dry-run.").add_argument
    add("--dry-run", action="store_true", help="estimate without building the weights")
    add("--gpu", type=_gpu, metavar="NAME", help="a card such as H100, or a size such as 24GiB; default: this machine")
    add("--lora", type=_positive, metavar="RANK", help="train adapters on every linear layer (needs peft)")
    add("--quantize", choices=QUANTIZERS, help="freeze the linear layers in this form (needs bitsandbytes)")
    add("--optimizer", choices=list(OPTIMIZERS), help="default: adamw")
    add("--shards", type=_positive, metavar="N", help="FSDP's ranks, each with its own batch; default: 1")
    add("--largest", choices=("batch-size", "length"), help="find the largest that fits")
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
    sizes = {"batch_size": options.batch_size, "length": options.length, "dtype": _DTYPES.get(options.dtype)}
    sizes["device"] = options.device and torch.device(options.device)
    if any(getattr(options, flag) not in (None, False) for flag in dry_run.FLAGS):
        results["estimate"] = drawn = dry_run.answer(options, sizes)
        plan = drawn.plan
    else:
        drawn = plan = _measure(options, sizes, results)
    if options.save:
        plan.save(options.save)
    if options.plot:
        plot(drawn, options.plot)


def _measure(options: argparse.Namespace, sizes: dict[str, Any], results: dict[str, Any]) -> Any:
    model, step = loading.load(options.model, trust_remote_code=options.trust_remote_code, **sizes)
    results["profile"] = profile(model, step, blocks=options.blocks)
    results["plan"] = fit(
        model,
        step,
        options.budget,
        blocks=options.blocks,
        minimize=options.minimize,
        offload=options.offload,
        exact=not options.inexact,
        progress=sys.stderr.isatty(),
    )
    return results["plan"]


def _one_line(error: Exception) -> str:
    text = " ".join(str(error).split()).replace("exact=False", "--inexact")
    explained = text and isinstance(error, (CheckpointError, ValueError, OSError, ImportError))
    return text if explained else f"{type(error).__name__}: {text}"


def main(argv: Sequence[str] | None = None) -> int:
    options = (parser := _parser()).parse_args(argv)
    if options.largest and getattr(options, options.largest.replace("-", "_")):
        parser.error(f"--largest {options.largest} finds that size, so leave out --{options.largest}")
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
    elif "estimate" in results and not options.json:
        print(printing.as_text(results["estimate"].sections(as_flags=True)), flush=True)
    elif results and not options.json:  # where no plan fits, the profile shows why
        print(*results.values(), sep="\n\n", flush=True)
    if failure is not None:
        print(f"ckptwrap: error: {failure}", file=sys.stderr)
    return int(failure is not None)
