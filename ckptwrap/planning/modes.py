"""Plans a model that is in eval mode for training as well."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from torch import nn

from ckptwrap.errors import BudgetError
from ckptwrap.measure.trials import Trials
from ckptwrap.planning.plan import Plan, behaviours_of, chunking_of


def is_in_eval_mode(trials: Trials) -> bool:
    return not any(block.training for block in trials.blocks.values())


def plan_in_either_mode(trials: Trials, make_plan: Callable[[], Plan]) -> tuple[Plan, bool]:
    """Plan a model that is in eval mode, as after loading, for training mode too, in which it will hold more.

    Failing that, the plan is for the model as it is. Also returns whether the plan was made in training mode.
    """
    if not is_in_eval_mode(trials):
        return make_plan(), False
    try:
        with in_training_mode(trials.model):
            plan = make_plan()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`keep` has no effect")
            behaviours = behaviours_of(plan.blocks, chunking_of(plan), trials.parts)
            peak = max(trials.ranks.gather(trials.ranks.in_step(lambda: trials.measure(behaviours))))
        if peak <= plan.budget_bytes:
            note = "The model is in eval mode. This plan is for training mode, and holds in both."
            return replace(plan, peak_bytes=max(plan.peak_bytes, peak), notes=(*plan.notes, note)), True
        reason = "a plan for it does not hold in eval mode"
    except Exception as error:
        reason = "no plan fits it" if isinstance(error, BudgetError) else f"the step raises {type(error).__name__}"
    plan = make_plan()
    return replace(plan, notes=(*plan.notes, f"This plan is for eval mode only. In training mode, {reason}.")), False


@contextmanager
def in_training_mode(model: nn.Module) -> Iterator[None]:
    """Set every module's `training` for a while. An overridden `train()` might do more than can be undone."""
    resting = [part for part in model.modules() if not part.training]
    try:
        for part in resting:
            part.training = True
        yield
    finally:
        for part in resting:
            part.training = False
