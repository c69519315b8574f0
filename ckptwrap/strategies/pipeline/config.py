"""Checkpoint a share of a model's blocks, or a number in each pipeline stage. The names are ColossalAI's."""

import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import nn

from ckptwrap.modules.blocks import Selector, find_blocks
from ckptwrap.planning.budget import Budget
from ckptwrap.strategies.arguments import check_count
from ckptwrap.strategies.pipeline.counts import counts_for_budget
from ckptwrap.wrapper import Wrapper, wrap, wrapper_of

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def _wrap_first(blocks: dict[str, nn.Module], count: int) -> None:
    """Wrap the first `count` blocks, whose activations would wait longest, and unwrap the rest."""
    for index, (path, block) in enumerate(blocks.items()):
        if index < count:
            wrap(block, Wrapper(path=path))
        elif wrapper_of(block) is not None:
            wrap(block, None)


@dataclass
class GradientCheckpointConfig:
    """Checkpoints a share of the blocks, from 0 to 1."""

    gradient_checkpointing_ratio: float | None = 0.0

    def __post_init__(self) -> None:
        self._check()

    def _check(self) -> None:
        """Validate the fields. Every use does this again, since they can be assigned later."""
        if (ratio := self.gradient_checkpointing_ratio) is None:
            return
        if not isinstance(ratio, numbers.Real):
            raise TypeError(f"gradient_checkpointing_ratio must be a number, not {type(ratio).__name__}.")
        if not 0 <= ratio <= 1:
            raise ValueError(f"gradient_checkpointing_ratio must be from 0 to 1, not {ratio!r}.")

    def get_num_ckpt_layers(self, num_layers: int) -> int:
        """The number of layers to checkpoint, which is int(ratio · num_layers)."""
        self._check()
        check_count("num_layers", num_layers)
        if self.gradient_checkpointing_ratio is None:
            raise RuntimeError("nothing says how many layers to checkpoint: give a ratio, or a count for each stage.")
        return int(self.gradient_checkpointing_ratio * num_layers)

    def apply(self, model: ModuleT, *, blocks: Selector | None = None) -> ModuleT:
        """Wrap the configured share of the blocks, from the first on, unwrap the rest, and return the model.

        `blocks` names them, as in `apply_checkpointing`. By default they are found.
        """
        found = find_blocks(model, blocks)
        _wrap_first(found, self.get_num_ckpt_layers(len(found)))
        return model


@dataclass
class PipelineGradientCheckpointConfig(GradientCheckpointConfig):
    """Checkpoints a given number of blocks in each pipeline stage. The numbers take precedence over the ratio.

    Example:
        >>> config = PipelineGradientCheckpointConfig(num_ckpt_layers_per_stage=[4, 4, 2, 2, 0, 0, 0, 0])
        >>> config.get_num_ckpt_layers(stage=2, num_stages=8, num_layers=9)
        2
    """

    num_ckpt_layers_per_stage: list[int] | None = None

    def _check(self) -> None:
        super()._check()
        if (counts := self.num_ckpt_layers_per_stage) is None:
            return
        if not isinstance(counts, Sequence):
            raise TypeError(f"num_ckpt_layers_per_stage must be a list, not {type(counts).__name__}.")
        for index, count in enumerate(counts):
            check_count(f"num_ckpt_layers_per_stage[{index}]", count)

    def get_num_ckpt_layers(  # type: ignore[override]
        self, stage: int, num_stages: int, num_layers: int, model_chunk_id: int = 0, num_model_chunks: int = 1
    ) -> int:
        """The number of layers to checkpoint in one chunk of one stage.

        That is entry stage + model_chunk_id · num_stages of the list. Without a list it is int(ratio · num_layers).
        """
        self._check()
        check_count("num_layers", num_layers)
        check_count("num_stages", num_stages, 1)
        check_count("num_model_chunks", num_model_chunks, 1)
        check_count("stage", stage, 0, num_stages - 1)
        check_count("model_chunk_id", model_chunk_id, 0, num_model_chunks - 1)
        if (counts := self.num_ckpt_layers_per_stage) is None:
            return super().get_num_ckpt_layers(num_layers)
        if len(counts) != num_stages * num_model_chunks:
            raise ValueError(
                f"num_ckpt_layers_per_stage has {len(counts)} entries, but {num_stages} stages of "
                f"{num_model_chunks} chunks each need {num_stages * num_model_chunks}."
            )
        if (count := counts[stage + model_chunk_id * num_stages]) > num_layers:
            raise ValueError(f"stage {stage}, chunk {model_chunk_id} cannot checkpoint {count} of {num_layers} layers.")
        return count

    def apply(  # type: ignore[override]
        self,
        model: ModuleT,
        stage: int,
        num_stages: int,
        model_chunk_id: int = 0,
        num_model_chunks: int = 1,
        *,
        blocks: Selector | None = None,
    ) -> ModuleT:
        """Wrap the first blocks of `model`, which is this stage's part alone, unwrap the rest, and return it."""
        found = find_blocks(model, blocks)
        _wrap_first(found, self.get_num_ckpt_layers(stage, num_stages, len(found), model_chunk_id, num_model_chunks))
        return model

    @classmethod
    def from_budget(
        cls,
        stages: Sequence[nn.Module],
        steps: Sequence[Callable[[], Any]],
        budget: Budget,
        *,
        num_microbatches: int,
        group: Any = None,
        blocks: Selector | None = None,
        return_outputs: bool = True,
    ) -> "PipelineGradientCheckpointConfig":
        """The fewest layers per stage that keep each within `budget` under 1F1B. The stages are left as they were.

        Args:
            stages: Every stage's module, in order, or with `group`, a list of this rank's one.
            steps: For each, a function that runs it on one micro-batch and returns its output, or for the last
                stage the loss. After the first stage, inputs should require grad, as they do in the pipeline.
            budget: Each stage's peak above parameters and gradients: bytes, a size such as "6GiB", or "auto".
            group: The pipeline's process group, whose ranks are the stages. All of them must make this call.
            blocks: The blocks of a stage, as in `apply`.
            return_outputs: Whether the schedule collects the last stage's outputs, as torch's does by default.

        Raises:
            BudgetError: A stage is over the budget with all of its blocks checkpointed.
        """
        counts = counts_for_budget(stages, steps, budget, num_microbatches, group, blocks, return_outputs)
        return cls(num_ckpt_layers_per_stage=counts)
