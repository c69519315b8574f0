"""The options that would make a step fit. Each is tried in a dry run of its own, except shards, which add up."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from ckptwrap.planning.dry.built import BuiltStep
from ckptwrap.planning.dry.options import EstimateOptions

Change = dict[str, Any]

_RANK = 16
_SHARDS = tuple(2**power for power in range(1, 11))


def find_remedies(
    built: BuiltStep, floor_bytes: int, rebuild: Callable[[EstimateOptions], BuiltStep]
) -> tuple[list[Change], list[str]]:
    """Those that are enough, and notes on those that could not be tried."""
    options, notes = built.options, []
    is_plan_enough = bool(found := [*_of_the_plan(built, {})])
    if floor_bytes <= built.asked_bytes():  # else only a smaller step helps
        for change in _of_the_weights(built):
            try:
                other = rebuild(replace(options, **change))
                enough = change if other.fits(other.options) else None
                if not (enough or is_plan_enough):
                    enough = next(_of_the_plan(other, change), None)
            except Exception as error:  # the step as it was given has run
                notes.append(f"With {' and '.join(change)} it was not tried: {' '.join(str(error).split())}")
                break
            found += filter(None, [enough])
            if enough == change:
                break
    more = [count for count in _SHARDS if count > options.shards]
    if (shards := next((count for count in more if built.has_room(floor_bytes, count)), None)) is not None:
        found.append({"shards": shards})
    elif not found:
        found += _with_shards(built, more)
    return found, notes


def _of_the_plan(built: BuiltStep, made: Change) -> Iterator[Change]:
    """On top of the change that has been made."""
    options = built.options
    changes: list[Change] = [{"exact": False}] * options.exact
    if options.offload is None:
        changes.append({"offload": "cpu" if built.run.is_gpu else "disk"})
    is_found = False
    for change in changes:
        if built.fits(replace(options, **made | change)):
            is_found = True
            yield made | change
    if len(changes) > 1 and not is_found and built.fits(replace(options, **(both := made | changes[0] | changes[1]))):
        yield both


def _of_the_weights(built: BuiltStep) -> Iterator[Change]:
    options, lora = built.options, dict[str, Any]()
    if options.lora is None and not hasattr(built.model, "peft_config"):
        yield (lora := {"lora": _RANK})
    if options.quantize != "nf4":
        yield lora | {"quantize": "nf4"}


def _with_shards(built: BuiltStep, counts: list[int]) -> list[Change]:
    """With everything else that lowers the floor."""
    if not counts or not built.has_room(0, counts[-1]):
        return []
    most = replace(built.options, shards=counts[-1])
    change: Change = {"exact": False} if most.exact else {}
    change |= {} if most.offload else {"offload": "cpu" if built.run.is_gpu else "disk"}
    floor = built.plan(1, replace(most, **change)).peak_bytes if change else None
    return [change | {"shards": count} for count in counts if floor is not None and built.has_room(floor, count)][:1]
