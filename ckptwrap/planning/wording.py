"""What a plan keeps, in the terms of the user's model and not of torch's operators."""

import re
from collections.abc import Iterable

from ckptwrap.engine.recorded.keep import KINDS

_OPERATOR = re.compile(r"(?P<path>.*):(?P<operator>[^:#]*)(#\d+(\.(?P<result>\d+))?)?")
_ADAPTER_PART = re.compile(r"\.(base_layer|lora_[a-zA-Z_]+)(\..*)?$")
_OF_ATTENTION = ("attention", "softmax", "bmm")
_OF_STATISTICS = ("rsqrt", "mean")
_IN_BETWEEN = ("add", "mul", "div", "sub", "cat", "clone", "pow", "neg", "_to_copy")


def of_kept(names: Iterable[str]) -> str:
    """Such as "attention, `mlp.up_proj` and dropout masks"."""
    terms = {_term(name) for name in names}
    terms -= {f"part of {term}" for term in terms}
    ordered = sorted(terms, key=lambda term: (term != "attention", not term.startswith("`"), term))
    return " and ".join(filter(None, [", ".join(ordered[:-1]), ordered[-1]]))


def _term(name: str) -> str:
    if (match := _OPERATOR.fullmatch(name)) is None:
        return name if name in KINDS else f"`{name}`"
    path, operator, is_main = _ADAPTER_PART.sub("", match["path"]), match["operator"], match["result"] in (None, "0")
    if any(word in operator for word in _OF_ATTENTION):
        return (
            "attention"
            if "attention" in operator or re.search("att", path, re.IGNORECASE) or not path
            else f"part of `{path}`"
        )
    if operator in ("bernoulli_", "div_") or (operator == "native_dropout" and not is_main):
        return "dropout masks"
    if operator in _OF_STATISTICS or ("norm" in operator and not is_main):
        return "norm statistics"
    if ".lora_" in match["path"]:
        return "adapter results"  # far smaller than the layer's own, as a rule
    if not path:
        return "residual sums" if operator.rstrip("_") == "add" else "results between its layers"
    is_whole = "norm" in path.lower() or operator.removesuffix("_") not in _IN_BETWEEN
    return f"`{path}`" if is_whole or ".base_layer" in match["path"] else f"part of `{path}`"
