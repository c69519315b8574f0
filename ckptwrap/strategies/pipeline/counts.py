"""Counts of checkpointed layers from a budget. Under 1F1B, stage i of n holds n - i micro-batches at once."""

from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch import nn

from ckptwrap.errors import BudgetError
from ckptwrap.measure.meter import device_of, meter_for
from ckptwrap.measure.sandbox import Sandbox
from ckptwrap.modules.blocks import Selector, find_blocks
from ckptwrap.planning.budget import Budget, parse_budget
from ckptwrap.planning.sizes import format_bytes
from ckptwrap.snapshot import memory
from ckptwrap.strategies.arguments import check_count
from ckptwrap.wrapper import Wrapper


class _Stage:
    """A pipeline stage, with the numbers of micro-batches in flight, losses and outputs that it holds at once."""

    def __init__(
        self, model: nn.Module, step: Any, selector: Selector | None, in_flight: int, losses: int, outputs: int
    ) -> None:
        self._model, self._sandbox = model, Sandbox(model, step)
        self.blocks, self.device = find_blocks(model, selector), device_of(model)
        self._in_flight, self._losses, self._outputs = in_flight, losses, outputs

    def peak_bytes(self, count: int) -> int:
        """The stage's peak with its first `count` blocks checkpointed.

        It is worked out from one micro-batch, so that trying a count needs less memory than running with it.
        """
        meter, sizes = meter_for(self.device), [0, 0]

        def note_sizes(_: nn.Module, args: tuple, kwargs: dict, output: Any) -> None:
            inputs = [tensor for tensor in memory.dense_tensors((args, kwargs)) if tensor.requires_grad]
            sizes[:] = (sum(map(memory.size_of, part)) for part in (inputs, memory.dense_tensors([output])))

        pairs = [
            (block, Wrapper(path=path) if index < count else None)
            for index, (path, block) in enumerate(self.blocks.items())
        ]
        with self._model.register_forward_hook(note_sizes, with_kwargs=True), self._sandbox.trial(pairs, meter=meter):
            result = self._sandbox.forward()
            meter.mark()
            result = result if getattr(result, "loss", None) is None else result.loss
            if not memory.dense_tensors([result]):
                raise TypeError(f"a step must return its stage's output or the loss, not {type(result).__name__}.")
            # A frozen first stage has no output that requires grad.
            if sent := [tensor for tensor in memory.dense_tensors([result]) if tensor.grad_fn is not None]:
                self._sandbox.backward(sent)
        peak_bytes = meter.finish()
        input_bytes, output_bytes = sizes
        # An input's gradient and an output are still being sent while the next micro-batch runs.
        waiting = (self._in_flight - 1) * meter.levels[0] + input_bytes + (0 if self._losses else output_bytes)
        # By storage: some losses, such as mse_loss, hold on to their unreduced values.
        losses = self._losses * sum(loss.untyped_storage().nbytes() for loss in memory.dense_tensors([result]))
        outputs = self._outputs * output_bytes
        return waiting + losses + outputs + max(peak_bytes, outputs)  # at the end the outputs are joined, as a copy


def _fewest(stage: _Stage, index: int, budget_bytes: int) -> int:
    count = len(stage.blocks)
    if (floor := stage.peak_bytes(count)) > budget_bytes:
        raise BudgetError(
            f"stage {index} does not fit in {format_bytes(budget_bytes)}. With all {count} blocks checkpointed it "
            f"needs {format_bytes(floor)} ({floor} bytes). Raise the budget, or use smaller micro-batches.",
            floor,
        )
    # One at a time: bisection would try counts that are far over the budget.
    while count and stage.peak_bytes(count - 1) <= budget_bytes:
        count -= 1
    return count


def counts_for_budget(
    stages: Sequence[nn.Module],
    steps: Sequence[Callable[[], Any]],
    budget: Budget,
    num_microbatches: int,
    group: Any,
    blocks: Selector | None,
    return_outputs: bool,
) -> list[int]:
    def own_counts() -> list[int]:
        limit = parse_budget(budget)
        if limit.share is not None:
            raise ValueError(f"a budget of {budget!r} is a share, but stages differ. Give bytes, a size or 'auto'.")
        check_count("num_microbatches", num_microbatches, 1)
        if not isinstance(stages, (Sequence, nn.ModuleList)) or not isinstance(steps, Sequence):
            raise TypeError("stages and steps must be lists, also if this rank has only one of each.")
        if not stages or len(stages) != len(steps) or (group is not None and len(stages) != 1):
            raise ValueError(
                f"got {len(stages)} stages and {len(steps)} steps. Give a step for each stage, and with `group`, "
                "only this rank's stage."
            )
        first, total = (0, len(stages)) if group is None else (dist.get_rank(group), dist.get_world_size(group))
        counts = []
        for index, (model, step) in enumerate(zip(stages, steps), first):
            in_flight, losses = min(total - index, num_microbatches), num_microbatches if index == total - 1 else 0
            stage = _Stage(model, step, blocks, in_flight, losses, losses if return_outputs else 0)
            counts.append(_fewest(stage, index, limit.in_bytes(model, stage.device, None) or 0))
        return counts

    return own_counts() if group is None else _from_every_rank(own_counts, group)


def _from_every_rank(work: Callable[[], list[int]], group: Any) -> list[int]:
    """Join the counts that `work` gives on each rank. If it raises on one rank, all raise, so that none waits."""
    outcomes: list[Any] = [None] * dist.get_world_size(group)
    try:
        counts = work()
    except Exception as error:
        floor = error.floor_bytes if isinstance(error, BudgetError) else None
        dist.all_gather_object(outcomes, (None, str(error), floor), group=group)
        raise
    dist.all_gather_object(outcomes, (counts, "", None), group=group)
    for rank, (found, message, floor) in enumerate(outcomes):
        if found is None:
            raise RuntimeError(f"stage {rank} failed: {message}") if floor is None else BudgetError(message, floor)
    return [count for found, _, _ in outcomes for count in found]
