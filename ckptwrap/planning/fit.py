"""`fit`: trace, solve, measure, and tighten until the measured peak is within the budget."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from tqdm.auto import tqdm

from ckptwrap import offload as offloading
from ckptwrap.block_strategy import REPLAYED, UNWRAPPED
from ckptwrap.engine.messages import ChangedInPlace
from ckptwrap.errors import BudgetError
from ckptwrap.measure.sandbox import Step, is_distributed, without_full_collections
from ckptwrap.measure.trace import HostCosts, Operator
from ckptwrap.measure.trials import Trials
from ckptwrap.modules.blocks import Selector, require_module
from ckptwrap.planning.budget import Budget, check_optimizer, parse_budget, resident_bytes
from ckptwrap.planning.guard import accept_state
from ckptwrap.planning.heads import chunkable_heads, why_unchunked
from ckptwrap.planning.identity import Identity
from ckptwrap.planning.model import costs
from ckptwrap.planning.model.analysis import Analysis
from ckptwrap.planning.model.candidates import Candidates, candidates_for
from ckptwrap.planning.model.compiling import adjust_for_compiler
from ckptwrap.planning.model.table import Solution, Table, TierModel, worst_case
from ckptwrap.planning.model.tabulation import table_for
from ckptwrap.planning.modes import in_training_mode, is_in_eval_mode, plan_in_either_mode
from ckptwrap.planning.plan import BlockPlan, Plan, behaviours_of
from ckptwrap.planning.sizes import format_bytes

_CORRECTIONS = 3
_UNMODELLED_BYTES = 2**16  # copies of small buffers and generator states; cheaper to allow for than to correct
_PREDICTION_MARGIN = 1.02  # a plan that is predicted to be at most this far over is still measured
_LOGITS_COPIES = 3  # in fp32, at the peak of a plain cross-entropy
_TRADE_OFF_POINTS = 12
_WORTH_COMPILING = 0.03  # of the budget, left unused


def fit(
    model: nn.Module,
    step: Step,
    budget: Budget = "auto",
    *,
    blocks: Selector | None = None,
    minimize: str = "time",
    offload: str | os.PathLike | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    exact: bool = True,
    progress: bool = True,
) -> Plan:
    """Wrap `model`, in place, for the fastest step whose peak is within `budget`, and return that plan.

    Weights, gradients, buffers and generators are left as they were. Earlier wrapping is replaced, unless this
    raises. Under DDP, FSDP or tensor parallelism, call it on every rank.

    Args:
        step: Runs forward on the largest batch that you expect, and returns the loss.
        budget: The peak above parameters and gradients: bytes, a size such as "6GiB", a float in (0, 1] as a share
            of the unwrapped peak, or "auto" for what the device has free.
        blocks: The blocks to choose for, as in `apply_checkpointing`. By default they are found.
        minimize: "time", as measured, or "flops", which gives the same plan on every run.
        offload: "cpu", "disk" or a directory: a tier that inputs and kept results may move to.
        optimizer: Its state, if not yet allocated, is set aside from what is free.
        exact: False also allows computing the output head and its cross-entropy in chunks, which changes rounding.
        progress: Show a progress bar.

    Raises:
        BudgetError: No plan fits. Its `floor_bytes` is the lowest peak that one reaches.
    """
    require_module(model, "model")
    limit, objective, tier = parse_budget(budget), costs.objective_named(minimize), offloading.resolve_tier(offload)
    check_optimizer(optimizer)
    trials = Trials(model, step, blocks)
    budget_bytes = limit.in_bytes(model, trials.device, optimizer)
    with tqdm(
        desc="ckptwrap: planning", total=2, unit="step", leave=False, disable=not (progress and trials.ranks.is_first)
    ) as bar:

        def advance() -> None:
            bar.total = max(bar.total, bar.n + 1)
            bar.update()

        trials.on_step = advance
        with without_full_collections():
            share = limit.share
            if share is not None and share < 1 and is_in_eval_mode(trials):  # a share of the model as it is
                budget_bytes, share = int(share * _Planner(trials, objective, tier).unwrapped_peak_bytes()), None
            plan, is_for_training = plan_in_either_mode(
                trials, lambda: _Planner(trials, objective, tier).plan(budget_bytes, share, exact)
            )
    plan.apply(model)
    accept_state(model, is_compiled=trials.is_compiled)
    if is_for_training:
        with in_training_mode(model):
            accept_state(model, is_compiled=trials.is_compiled, as_well=True)
    return plan


def tier_model(tier: str | None, device: torch.device) -> TierModel | None:
    if tier is None or (tier == "cpu" and device.type == "cpu"):
        return None
    return TierModel(offloading.bandwidth(tier, device), device.type != "cpu", offloading.MIN_BYTES)


@dataclass
class _TracedStep:
    """A trace, the heads that were chunked in it, and the peak that it implies for the unwrapped step."""

    analysis: Analysis
    heads: tuple[str, ...]
    unwrapped_peak_bytes: int


class _Planner:
    """One run of `fit`.

    Every decision rests on figures gathered from all ranks, so that all run the same number of steps.
    """

    def __init__(self, trials: Trials, objective: costs.Objective, tier: str | None) -> None:
        self._trials, self._objective, self._tier = trials, objective, tier
        self._budgets: list[int] = []
        self._skipped_input_bytes: list[int] = []
        self._notes: list[str] = []
        self._unchunked: _TracedStep | None = None
        self._logits_bytes = 0

    def plan(self, budget_bytes: int | None, share: float | None, exact: bool) -> Plan:
        traced = None if exact else self._trace_chunked()
        if traced is None or share is not None:
            self._unchunked = self._trace(())[0]
        if share is not None:
            assert self._unchunked is not None
            budget_bytes = int(share * self._unchunked.unwrapped_peak_bytes)
        assert budget_bytes is not None
        self._budgets = self._trials.ranks.gather(budget_bytes)
        traced = traced or self._unchunked
        assert traced is not None
        self._allow_for_skipped_blocks(traced)
        return self._unwrapped_if_it_fits(traced, share) or self._solve(traced, exact)

    def unwrapped_peak_bytes(self) -> int:
        return self._trace(())[0].unwrapped_peak_bytes

    def _allow_for_skipped_blocks(self, traced: _TracedStep) -> None:
        """Under layer drop, a later step may run more blocks than the traced one. Each would hold its input."""
        calls, trials = traced.analysis.trace.calls, self._trials
        ran, inputs = {call.block for call in calls}, {call.block_class: 0 for call in calls}
        for call in calls:
            inputs[call.block_class] = max(inputs[call.block_class], call.input_bytes)
        skipped = [type(block).__name__ for name, block in trials.blocks.items() if name not in ran]
        self._skipped_input_bytes = trials.ranks.gather(sum(inputs.get(name, 0) for name in skipped))
        if counting := [call.block for call in calls if call.has_counters and not call.is_recordable]:
            self._notes.append(f"'{counting[0]}' increases an int attribute, which each replay increases again.")
        if skipped:
            self._notes.append(f"{len(skipped)} blocks did not run in this step. They are replayed if they do.")

    def _trace(self, heads: tuple[str, ...]) -> tuple[_TracedStep, list[str]]:
        """Trace a step with these heads chunked. Also every rank's reason, if any, why the loss was not chunked."""
        trials, findings = self._trials, self._trials.first_call_findings()
        trace, report = trials.ranks.in_step(lambda: trials.trace(heads))
        if any(trials.ranks.gather(trials.first_call_findings() != findings)):
            trace, report = trials.ranks.in_step(lambda: trials.trace(heads))
        if trials.is_compiled:
            adjust_for_compiler(trace)
        analysis = Analysis(trace)
        reasons = trials.ranks.gather(why_unchunked(report) if heads else None)
        return _TracedStep(analysis, heads, int(analysis.memory({}).max())), [reason for reason in reasons if reason]

    def _trace_chunked(self) -> _TracedStep | None:
        trials = self._trials
        heads, self._notes = chunkable_heads(trials.model, trials.blocks)
        if not heads:
            return None

        def note_size(_module: nn.Module, _args: tuple, logits: torch.Tensor) -> None:
            self._logits_bytes += 4 * logits.numel()

        hooks = [trials.parts[name].register_forward_hook(note_size) for name in heads]
        try:
            traced, reasons = self._trace(heads)
        finally:
            for hook in hooks:
                hook.remove()
        self._notes += reasons[:1]
        return None if reasons else traced

    def _unwrapped_if_it_fits(self, traced: _TracedStep, share: float | None) -> Plan | None:
        unchunked = self._unchunked or traced
        expected = unchunked.unwrapped_peak_bytes + (0 if self._unchunked else _LOGITS_COPIES * self._logits_bytes)
        if any(
            peak > _PREDICTION_MARGIN * budget
            for peak, budget in zip(self._trials.ranks.gather(expected), self._budgets)
        ):
            return None
        held = unchunked.analysis.unwrapped_held()
        solution = Solution(dict.fromkeys(held, UNWRAPPED), expected, costs.Cost(), held)
        peaks = self._measure(solution, ())
        if share == 1:
            self._budgets = peaks
        self._unchunked = _TracedStep(unchunked.analysis, (), self._own(peaks))
        return self._finish(self._unchunked, solution, peaks, None) if self._excess(peaks) <= 0 else None

    def _tables(self, traced: _TracedStep) -> tuple[Table, Table]:
        """A table of all candidates, and one of those that owe nothing to timings, which sets a repeatable floor."""
        ranks, trace = self._trials.ranks, traced.analysis.trace

        def candidates_of(*objectives: Callable[[HostCosts, Operator], float]) -> Candidates:
            return ranks.gather(ranks.in_step(lambda: candidates_for(trace, objectives) if ranks.is_first else {}))[0]

        repeatable = candidates = candidates_of(costs.FLOPS.of_operator, costs.bytes_moved)
        if self._objective is costs.TIME:
            timed = candidates_of(costs.TIME.of_operator)
            candidates = {block: list(dict.fromkeys(repeatable[block] + sets)) for block, sets in timed.items()}
        tier = tier_model(self._tier, self._trials.device)
        own = ranks.in_step(lambda: table_for(trace, candidates, traced.analysis.baseline, tier))
        table = worst_case(ranks.gather(own), self._budgets)
        if self._trials.is_compiled and table.predict({}).peak_bytes <= self._budgets[0]:
            table = table.without_chains_or_offload()
        return table, table.only(lambda block, strategy: strategy.keep is None or strategy.keep in repeatable[block])

    def _solve(self, traced: _TracedStep, exact: bool) -> Plan:
        tables = self._tables(traced)
        try:
            return self._search(traced, exact, *tables)
        except ChangedInPlace:
            if is_distributed():  # a reducer cannot go on after a backward that has failed
                raise
        self._notes.append("No results are kept, since the step changes one of them in place before backward.")
        return self._search(traced, exact, *(table.only(lambda _, strategy: strategy.keep is None) for table in tables))

    def _search(self, traced: _TracedStep, exact: bool, table: Table, repeatable: Table) -> Plan:
        """Solve, measure, and lower the target until a plan fits. Failing that, try the floor."""
        target = self._budgets[0] - max(self._skipped_input_bytes) - min(_UNMODELLED_BYTES, self._budgets[0] // 500)
        for correction in range(_CORRECTIONS if target >= repeatable.floor_bytes() else 0):
            if (solution := table.solve(target, self._objective)) is None:
                break
            peaks = self._measure(solution, traced.heads)
            is_lowest = solution.peak_bytes <= table.floor_bytes()  # then there is no room to make for drift
            if (excess := self._excess(peaks) + (0 if is_lowest else solution.drift_bytes)) <= 0:
                return self._finish(traced, *self._loosened(traced, table, solution, peaks), table)
            if is_lowest:
                break
            target = solution.peak_bytes + solution.slack_bytes - excess * 2**correction
        lowest, peaks = self._lowest(traced, repeatable)
        if self._excess(peaks) > 0:
            raise self._out_of_reach(traced, lowest, [peak + lowest.drift_bytes for peak in peaks], exact)
        return self._finish(traced, *self._loosened(traced, table, lowest, peaks), table)

    def _loosened(
        self, traced: _TracedStep, table: Table, solution: Solution, peaks: list[int]
    ) -> tuple[Solution, list[int]]:
        """A compiler's step holds less than the eager trace predicts. Hand that out, for as long as the plan fits."""
        too_high = math.inf
        for _ in range(_CORRECTIONS if self._trials.is_compiled else 0):
            spare = -self._excess(peaks) - solution.drift_bytes
            if spare < _WORTH_COMPILING * self._budgets[0]:
                break
            predicted = solution.peak_bytes + solution.slack_bytes
            looser = table.solve(target := int(min(predicted + spare, (predicted + too_high) / 2)), self._objective)
            if looser is None or looser.strategies == solution.strategies:
                break
            if self._excess(measured := self._measure(looser, traced.heads)) + looser.drift_bytes <= 0:
                solution, peaks = looser, measured
            else:
                too_high = target
        return solution, peaks

    def _lowest(self, traced: _TracedStep, repeatable: Table) -> tuple[Solution, list[int]]:
        """The plan that sets the floor, and its peaks: the first of a few that fits, or else the one that peaks lowest.

        They are the same whatever the budget, so a floor that is named is accepted. Beside the one that is predicted
        lowest they are those of torch's checkpoint on every block and on none, in case the prediction is wrong.
        """
        measured: list[tuple[Solution, list[int]]] = []
        for table in (
            repeatable,
            repeatable.only(lambda _, strategy: strategy == REPLAYED),
            repeatable.only(lambda _, strategy: strategy == UNWRAPPED),
        ):
            solution = table.lowest()
            least = min((max(peaks) for _, peaks in measured), default=math.inf)
            if solution.peak_bytes < _PREDICTION_MARGIN * least and all(
                solution.strategies != own.strategies for own, _ in measured
            ):
                measured.append((solution, self._measure(solution, traced.heads)))
                if self._excess(measured[-1][1]) <= 0:
                    break
        return min(measured, key=lambda pair: self._excess(pair[1]))

    def _measure(self, solution: Solution, heads: tuple[str, ...]) -> list[int]:
        trials = self._trials
        behaviours = behaviours_of(self._block_plans(solution), heads, trials.parts)
        peaks = trials.ranks.gather(trials.ranks.in_step(lambda: trials.measure(behaviours)))
        return [peak + reserve for peak, reserve in zip(peaks, self._skipped_input_bytes)]

    def _block_plans(self, solution: Solution) -> tuple[BlockPlan, ...]:
        return tuple(
            BlockPlan.of(
                name, solution.strategy_of(name, self._tier, self._trials.copy_inputs), solution.held_bytes.get(name, 0)
            )
            for name in self._trials.blocks
        )

    def _excess(self, peaks: list[int]) -> int:
        return max(peak - budget for peak, budget in zip(peaks, self._budgets))

    def _own(self, values: list[int]) -> int:
        return values[self._trials.ranks.index]

    def _finish(self, traced: _TracedStep, solution: Solution, peaks: list[int], table: Table | None) -> Plan:
        analysis, model = traced.analysis, self._trials.model
        times = costs.UnwrappedTimes.of(analysis.trace)
        points = [] if table is None else table.trade_off(self._objective, _TRADE_OFF_POINTS)
        return Plan(
            Identity.of(model),
            self._block_plans(solution),
            traced.heads,
            peak_bytes=max(peaks),
            budget_bytes=max(self._budgets),
            unwrapped_peak_bytes=None if self._unchunked is None else self._unchunked.unwrapped_peak_bytes,
            resident_bytes=resident_bytes(model),
            slowdown=times.slowdown(solution.cost),
            replayed_flops=int(solution.cost.flops),
            notes=tuple(self._notes),
            memory_before=(self._unchunked or traced).analysis.curve({}),
            memory_after=analysis.curve(solution.strategies),
            trade_off=tuple((max(point.peak_bytes, 0), times.slowdown(point.cost)) for point in points),
        )

    def _out_of_reach(self, traced: _TracedStep, lowest: Solution, peaks: list[int], exact: bool) -> BudgetError:
        ranks = self._trials.ranks
        worst = max(range(len(peaks)), key=lambda rank: peaks[rank] - self._budgets[rank])
        owners = list(ranks.gather(traced.analysis.owners_at_peak(lowest.strategies))[worst].items())
        scale = min(1.0, peaks[worst] / max(sum(nbytes for _, nbytes in owners), 1))  # the parts are only predicted
        held = "; ".join(f"{format_bytes(scale * nbytes)} is {owner}" for owner, nbytes in owners[:3])
        message = (
            f"no plan fits in {format_bytes(self._budgets[worst])} ({self._budgets[worst]} bytes)"
            f"{f' on rank {worst}' if len(peaks) > 1 else ''}. "
            f"The smallest needs {format_bytes(peaks[worst])} ({peaks[worst]} bytes), of which {held}."
        )
        notes = list(self._notes)
        if exact and (chunked := self._trace_chunked()) is not None:
            lower = max(self._measure(self._tables(chunked)[1].lowest(), chunked.heads))
            notes += [f"With exact=False it needs {format_bytes(lower)}."] * (lower < max(peaks))
        return BudgetError(" ".join([message, *notes, "Raise the budget, or use a smaller batch."]), max(peaks))
