"""Tries a step with other guesses at the computed values that it reads, to find those that its memory depends on."""

from collections.abc import Callable

from ckptwrap.dry_run.running.assumptions import Assumptions, Site, refuse
from ckptwrap.errors import CheckpointError

_MOST_TRIES = 24
_SAME_PEAK = 0.002


class Guesses:
    """Settles `assumptions` for one step."""

    def __init__(self, assumptions: Assumptions, peak_of_step: Callable[[], int]) -> None:
        self._assumptions, self._peak_of_step = assumptions, peak_of_step
        self._tried: set[Site] = set()

    def settle(self) -> None:
        """Take each condition as false, unless the step then fails or holds less.

        Refuse a size that follows a number.
        """
        assumptions, peak = self._assumptions, self._get_past_errors()
        while (site := self._next_condition(assumptions.conditions)) is not None:
            seen = assumptions.conditions
            assumptions.true.add(site)
            if (other := self._peak_or_none()) is not None and other > peak:  # as when an expert was passed over
                peak = other
            else:
                assumptions.true.remove(site)
                assumptions.conditions = seen
        for place in sorted(assumptions.numbers)[:_MOST_TRIES]:
            assumptions.varied = {place}
            if (other := self._peak_or_none()) is None or abs(other - peak) > _SAME_PEAK * peak:
                refuse("a number", place)
        if self._tried or assumptions.varied:
            assumptions.varied = set()
            self._run()

    def _next_condition(self, conditions: list[Site]) -> Site | None:
        site = next((site for site in conditions if site not in self._tried), None)
        if site is None or len(self._tried) >= _MOST_TRIES:
            return None
        self._tried.add(site)
        return site

    def _run(self) -> int:
        self._assumptions.forget()
        return self._peak_of_step()

    def _peak_or_none(self) -> int | None:
        try:
            return self._run()
        except Exception:  # a guard
            return None

    def _get_past_errors(self) -> int:
        """Run the step until it ends. After an error, as from an `assert`, the latest condition becomes true."""
        assumptions, errors = self._assumptions, []
        while True:
            try:
                return self._run()
            except Exception as error:
                errors.append(error)
            if (site := self._next_condition(assumptions.conditions[::-1])) is None:
                break
            assumptions.true.add(site)
        places = sorted({site.place for site in self._tried} | assumptions.numbers)
        if not places or isinstance(errors[0], CheckpointError):
            raise errors[0]
        raise CheckpointError(
            f"the step raises {type(errors[0]).__name__}: {errors[0]}. Before that it reads values that a dry run does "
            f"not have, at {', '.join(places)}. If that is the cause, leave those out, or measure a real step with fit."
        ) from errors[0]
