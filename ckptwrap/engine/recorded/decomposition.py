"""Learns a template by watching one call's operators. Only a signature's first call runs under this dispatch mode."""

import weakref
from collections.abc import Collection
from typing import Any

from torch import Tensor

from ckptwrap import _compat
from ckptwrap.engine import operators
from ckptwrap.engine.recorded.layouts import Undescribable, layout_of
from ckptwrap.engine.recorded.storages import CallArguments, Storages
from ckptwrap.engine.recorded.templates import (
    Blank,
    Parts,
    Read,
    SlotSource,
    Template,
    TemplateOperator,
    TemplateResult,
)
from ckptwrap.engine.recorded.values import Value
from ckptwrap.snapshot import generators, memory


def outputs_of(result: Any) -> Any:
    return result if isinstance(result, (tuple, list)) else (result,)


class Decomposer(_compat.DispatchMode):
    """The dispatch mode that builds the template of the call that runs under it.

    `sources` are the call's tensors, if it has a signature. The tensors of the slots in `retain` are kept at hand.
    """

    def __init__(self, storages: Storages, sources: CallArguments | None, retain: Collection[int]) -> None:
        super().__init__()
        self.template = template = Template()
        self._storages, self._retain = storages, retain
        self._arguments = [] if sources is None else sources.tensors
        self.values: list[Value | None] = [] if sources is None else list(sources.values)
        self._slots: dict[weakref.ref, int] = {}
        template.nbytes = [tensor.untyped_storage().nbytes() for tensor in self._arguments]
        template.is_reusable = sources is not None
        for slot, tensor in enumerate(self._arguments):
            if (first := self._slots.setdefault(weakref.ref(tensor.untyped_storage()), slot)) != slot:
                # The signature shows that arguments share a storage only if they have the same value.
                template.is_reusable &= self.values[slot] is self.values[first] is not None
        self.states: dict[TemplateOperator, Any] = {}  # the generator's state before each operator that draws
        self.overwrites_held = False
        self._unread = {slot for slot in self._slots.values() if _may_be_a_number(self._arguments[slot])}
        self._retained: dict[int, Tensor] = {}
        self._written: dict[weakref.ref, tuple[int, Tensor]] = {}  # by storage: the source's slot, and a tensor on it
        self._is_foreign = False  # if so, a kernel that torch cannot see may add to what an operator has made

    @_compat.skipped_by_compiler
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(hasattr(cls, "__tensor_flatten__") for cls in types):
            self._is_foreign |= not all(cls.__module__.startswith("torch.") for cls in types)
            return NotImplemented  # the call comes back as operators on plain tensors
        facts, kwargs = operators.facts_of(func), kwargs or {}
        if facts.is_view:
            return func(*args, **kwargs)
        with _compat.without_subclass_functions(), _compat.sharing_versions():
            operator, written = self._before(facts, args, kwargs)
        result = func(*args, **kwargs)
        with _compat.without_subclass_functions():
            self._after(operator, result, written)
        return result

    def _before(
        self, facts: operators.Facts, args: Any, kwargs: dict[str, Any]
    ) -> tuple[TemplateOperator, list[Tensor]]:
        template, operator = self.template, TemplateOperator(facts, device := operators.device_of(args, kwargs))
        written = [tensor for tensor in facts.written(args, kwargs) if memory.is_dense(tensor)]
        template.is_reusable &= not facts.depends_on_data(args)
        operator.call, keywords = facts.binding_for(args, kwargs)
        operator.is_repeatable = facts.repeats(args, kwargs, device) and _compat.forward_grad_enabled()
        described: dict[int, Any] = {}
        try:
            for tensor in written if facts.updates_statistics else args[:1] if self._ignores_first(facts, args) else ():
                described[id(tensor)] = Blank(layout_of(tensor), tensor.untyped_storage().nbytes())
            if not facts.allocates:
                operator.args = [self._describe(item, operator, described) for item in args]
                operator.kwargs = {name: self._describe(item, operator, described) for name, item in keywords.items()}
        except Undescribable:
            operator.is_repeatable = False
        if self._is_foreign and (facts.name == "clone" or not operator.reads):
            operator.is_repeatable = False
        for tensor in written:
            self._before_write(tensor, facts.updates_statistics)
        if facts.updates_statistics:
            written = []
        if operator.is_repeatable:
            operator.writes = [described[id(tensor)] for tensor in written]
            if facts.draws(args, kwargs):
                template.is_reusable &= template.draws_on is None  # only the state before the call can be had
                operator.draws_on = template.draws_on = device
                self.states[operator] = generators.fork(device)
        else:
            operator.reads = []
        return operator, written

    def _ignores_first(self, facts: operators.Facts, args: Any) -> bool:
        if not (facts.ignores_first or facts.overwrites_first) or not memory.is_dense(first := args[0]):
            return False
        if facts.ignores_first:
            return True
        is_whole = first.numel() * first.element_size() == first.untyped_storage().nbytes() and 0 not in first.stride()
        return is_whole and not memory.shares_storage(first, memory.dense_tensors(args[1:]))

    def _describe(self, item: Any, operator: TemplateOperator, described: dict[int, Any]) -> Any:
        if isinstance(item, (list, tuple)):
            return [self._describe(part, operator, described) for part in item]
        if not isinstance(item, Tensor):
            return item
        if id(item) not in described:
            if not memory.is_dense(item):
                raise Undescribable
            operator.reads.append(slot := self._slot_of(item))
            self._unread.discard(slot)
            described[id(item)] = Read(len(operator.reads) - 1, layout_of(item))
        return described[id(item)]

    def _slot_of(self, tensor: Tensor) -> int:
        if (slot := self._slots.get(key := weakref.ref(tensor.untyped_storage()))) is None:
            value = self._storages.entry_for(tensor, key)[0]  # a part of an argument, or autocast's cached cast
            self.template.is_reusable = False
            slot = self._new_slot(tensor, value)
        return slot

    def _new_slot(self, tensor: Tensor, value: Value | None = None) -> int:
        storage = tensor.untyped_storage()
        slot = self._slots[weakref.ref(storage)] = len(self.values)
        self.values.append(value)
        self.template.nbytes.append(storage.nbytes())
        return slot

    def _before_write(self, tensor: Tensor, is_statistic: bool) -> None:
        slot = self._slots.get(key := weakref.ref(tensor.untyped_storage()))
        if slot in self.template.makers:
            self._retained.pop(slot, None)
            return
        if slot is None:
            self.template.is_reusable = False
        else:
            self.template.writes.append((slot, is_statistic))
            self._unread.discard(slot)
        is_read = any(slot in operator.reads for operator in self.template.operators)
        if is_statistic and not is_read:
            self._storages.before_unseen_write(tensor)
        elif slot is None or self.values[slot] is None or not self._storages.before_write(tensor):
            self._storages.before_unseen_write(tensor)
            self.overwrites_held = True
        else:
            self._written[key] = slot, tensor
        self.template.is_reusable &= not (is_statistic and is_read)

    def _after(self, operator: TemplateOperator, result: Any, written: list[Tensor]) -> None:
        made = [
            (position, tensor)
            for position, tensor in enumerate(outputs_of(result))
            if isinstance(tensor, Tensor) and memory.is_dense(tensor)
        ]
        made = [item for item in made if weakref.ref(item[1].untyped_storage()) not in self._slots]
        for position, tensor in (*made, *zip(range(-1, -1 - len(written), -1), written)):
            slot = self._new_slot(tensor)
            self.template.makers[slot] = operator
            operator.results.append(TemplateResult(slot, layout_of(tensor), position))
            if slot in self._retain or not operator.is_repeatable:
                self._retained[slot] = tensor
        if _has_only_positional_reads(operator) and not operator.draws_on:
            operator.plain_reads = [(i, *item) for i, item in enumerate(operator.args) if type(item) is Read]
        only = written[0] if written else None if not made else made[0][1]
        operator.has_one_result = len(operator.results) == 1 and result is only
        if written and not operator.has_one_result:
            operator.plain_reads = None
        self.template.operators.append(operator)

    def finish(self, result: Any, saved: list[tuple[Tensor, int]]) -> list:
        """Complete the template, and return the tensors that its places refer to."""
        template = self.template
        tensors = [*self._arguments, *outputs_of(result), *(tensor for tensor, _ in saved)]
        first_saved = len(tensors) - len(saved)
        # An integer may have been read as a Python number, by no operator.
        template.is_reusable &= not (self._unread and template.operators)
        outputs: list[tuple[int | None, Any]] = [(i, tensors[i]) for i in range(len(self._arguments), first_saved)]
        for slot, tensor in self._written.values():
            outputs.append((slot, tensors[slot]) if slot < len(self._arguments) else (None, tensor))
        if not template.operators:  # the call only made views, unless dispatch modes were switched off
            template.is_reusable &= all(
                key in self._slots for _, t in outputs if isinstance(t, Tensor) for key in memory.storages_of(t)
            )
        listed = set()
        for position, output in outputs:
            for part in _compat.inner_tensors(output) if isinstance(output, Tensor) else ():
                if (made := self._made_slot(part)) is not None and made not in listed:
                    listed.add(made)
                    place = self._place(made, part, position if part is output else None, tensors)
                    template.outputs.append((place.position, made, place.layout))
        for position, (tensor, version) in enumerate(saved, first_saved):
            is_stale = _compat.version(tensor) != version
            template.saves.append(None if is_stale else self._saved(tensor, position, tensors))
        for slot, tensor in self._retained.items():
            if slot not in template.places:
                template.retained[slot] = SlotSource(len(tensors), layout_of(tensor))
                tensors.append(tensor)
        template.finish(len(self._arguments), first_saved)
        return tensors

    def _made_slot(self, tensor: Tensor) -> int | None:
        slot = self._slots.get(weakref.ref(tensor.untyped_storage())) if memory.is_dense(tensor) else None
        return slot if slot in self.template.makers else None

    def _place(self, slot: int, tensor: Tensor, position: int | None, tensors: list) -> SlotSource:
        if position is None:
            position, self.template.is_reusable = len(tensors), False
            tensors.append(tensor)
        return self.template.places.setdefault(slot, SlotSource(position, layout_of(tensor)))

    def _saved(self, tensor: Any, position: int | None, tensors: list) -> tuple[int, Any] | Parts | None:
        if not isinstance(tensor, Tensor):
            return None
        if _compat.is_wrapper_subclass(tensor) and not memory.is_weight(tensor):
            self.template.is_reusable = False
            parts, assemble = _compat.flatten_subclass(tensor)
            # A jagged tensor is known by the very object that holds its offsets.
            floats = {
                name: part for name, part in parts.items() if not tensor.is_nested or name == _compat.JAGGED_VALUES
            }
            return Parts({name: self._saved(floats.get(name), None, tensors) for name in parts}, assemble)
        if not memory.is_dense(tensor) or (slot := self._slots.get(weakref.ref(tensor.untyped_storage()))) is None:
            return None
        if slot in self.template.makers:
            self._place(slot, tensor, position, tensors)
        return slot, layout_of(tensor)


def _may_be_a_number(tensor: Tensor) -> bool:
    return tensor.dim() < 2 and not tensor.is_floating_point()


def _has_only_positional_reads(operator: TemplateOperator) -> bool:
    others = [item for item in operator.args if type(item) is not Read] + list(operator.kwargs.values())
    items = (item for other in others for item in (other if type(other) is list else [other]))
    return not any(type(item) in (Read, Blank) for item in items)
