"""Checks of the front ends' arguments."""

import math
import numbers
from typing import Any


def check_count(name: str, value: Any, least: int = 0, most: float = math.inf) -> None:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}.")
    if not least <= int(value) <= most:
        allowed = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be {allowed}, not {value}.")
