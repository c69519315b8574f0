"""What the engine needs to know about an operator, worked out once from its schema and tags."""

from typing import Any

import torch
from torch import Tensor

from ckptwrap import _compat
from ckptwrap.engine import ambient

_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "_int_mm", "_scaled_mm", "_grouped_mm"}

# Their first argument gives only a shape, or is overwritten whole.
_SHAPE_ONLY = {f"{fill}_like" for fill in ("zeros", "ones", "full", "rand", "randn", "randint")}
_SHAPE_ONLY |= {"new_zeros", "new_ones", "new_full"}
_OVERWRITES = {"bernoulli_", "uniform_", "normal_", "exponential_", "random_", "fill_", "zero_", "copy_"}
_ALLOCATES = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}

# The schemas of these do not say that they update their running statistics.
_UNDECLARED_WRITES = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "batch_norm_update_stats"}
_UNDECLARED_WRITES |= {"batch_norm_gather_stats", "batch_norm_gather_stats_with_counts"}

# Ties may fall differently the second time.
_UNREPEATABLE = {"topk", "kthvalue", "median", "mode", "resize_", "resize_as_"}


class Facts:
    def __init__(self, operator: Any) -> None:
        schema = _compat.schema(operator)
        namespace, _, name = ("higher_order::" + operator.name() if schema is None else schema.name).partition("::")
        parameters = schema.arguments if schema is not None else []
        tags = getattr(operator, "tags", ())
        self.name, self.operator, self.call = name, operator, _compat.direct_call(operator)
        self.is_builtin = namespace == "aten"
        self.positions = {parameter.name: index for index, parameter in enumerate(parameters)}
        self.defaults = {parameter.name: parameter.default_value for parameter in parameters}
        self.writes = [
            parameter.name
            for parameter in parameters
            if (parameter.alias_info is not None and parameter.alias_info.is_write)
            or (name in _UNDECLARED_WRITES and parameter.name in ("running_mean", "running_var"))
        ]
        self.is_view = name not in _UNREPEATABLE and (
            getattr(operator, "is_view", False) or torch.Tag.inplace_view in tags or name == "_unsafe_view"
        )
        self.is_in_place = name.endswith("_")
        self.is_random = torch.Tag.nondeterministic_seeded in tags
        self.is_mask = name == "bernoulli_"
        self.allocates = name in _ALLOCATES
        self.ignores_first = name in _SHAPE_ONLY
        self.overwrites_first = name in _OVERWRITES
        # Collectives and other packages' operators may have effects, and are run once.
        self.is_repeatable = self.is_builtin and name not in _UNREPEATABLE and "rnn" not in name
        # It only reads its arguments, all of them, and returns new tensors.
        self.is_plain = self.is_repeatable and not (
            self.writes or self.is_random or self.allocates or self.ignores_first
        )
        is_elementwise = torch.Tag.pointwise in tags or name == "_to_copy"
        self.read_settings = (ambient.OF_ELEMENTWISE if is_elementwise else ambient.OF_KERNELS).read
        self.kind = "other"
        if name in _PRODUCTS:
            self.kind = "matmul"
        elif "convolution" in name:
            self.kind = "convolution"
        elif "attention" in name or "attn" in name:
            self.kind = "attention"
        elif self.is_random:
            self.kind = "random"

    def argument(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        position = self.positions.get(name)
        if position is not None and position < len(args):
            return args[position]
        return kwargs.get(name, self.defaults.get(name))

    def written(self, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
        """The tensors that this call changes in place."""
        if not self.writes or self.is_view:
            return []
        if self.name in _UNDECLARED_WRITES and self.argument("training", args, kwargs) is False:
            return []
        values = [self.argument(name, args, kwargs) for name in self.writes]
        return [leaf for leaf in _compat.tree_leaves(values) if isinstance(leaf, Tensor)]

    def draws(self, args: Any, kwargs: dict[str, Any]) -> bool:
        """Whether this call uses a generator. Attention is tagged as random even without dropout."""
        return self.is_random and self.argument("dropout_p", args, kwargs) != 0


known: dict[int, Facts] = {}  # by id, since an operator's own hash is written in Python


def facts_of(operator: Any) -> Facts:
    return known.get(id(operator)) or known.setdefault(id(operator), Facts(operator))
