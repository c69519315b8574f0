"""Records a forward's torch calls, so that what they made can be dropped and computed again.

A function mode costs a third of a dispatch mode, sits above tensor subclasses, leaves composite operators on their
usual path, and sees an address being taken. Each known call is looked up by its signature, runs as it would unwatched,
and is then noted as the operators of its template.
"""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ckptwrap import _compat
from ckptwrap.engine import messages
from ckptwrap.engine.calls import known, values
from ckptwrap.engine.calls.decomposition import Decomposer, outputs_of
from ckptwrap.engine.calls.keep import Policy
from ckptwrap.engine.calls.known import Effect, Known
from ckptwrap.engine.calls.layouts import Undescribable
from ckptwrap.engine.calls.storages import NoSignature, Saved, Sources, Storages
from ckptwrap.engine.calls.templates import Parts, Selection, Template
from ckptwrap.engine.calls.values import Value
from ckptwrap.snapshot import generators, memory, settings, threads

_MOST_TEMPLATES = 4096
_templates: dict[tuple, Template] = {}

_NONE, _VIEW, _OPERATORS = Effect.NONE, Effect.VIEW, Effect.OPERATORS
_ref, _version, _remembered = weakref.ref, _compat.unchecked_version, known.remembered
_is_compiling, _forward_grad_enabled = torch.compiler.is_dynamo_compiling, _compat.forward_grad_enabled


class Recorder(TorchFunctionMode):
    """`paths` has each submodule's path by its id, and `frame` is that of the caller of forward."""

    decomposer = Decomposer

    def __init__(self, name: str, policy: Policy, paths: dict[int, str], storages: Storages, frame: Any) -> None:
        self._name, self._policy, self._paths, self._frame = name, policy, paths, frame
        self.storages = storages
        self._pending: list[Saved] | None = None  # what the call that is running has saved
        self._turns: dict[tuple[str, str], int] = {}
        self._order = 0
        self._seen_in_function: list[Tensor] = []  # views that a custom Function may return

    @_compat.untraced
    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if _is_compiling():
            return func(*args, **(kwargs or {}))
        about = _remembered.get(func) or known.about(func)
        if (effect := about[0]) is _NONE:
            return func(*args, **kwargs) if kwargs else func(*args)
        if not _forward_grad_enabled():
            return self._in_custom_function(about, func, args, kwargs or {})
        if self._seen_in_function:
            self._after_custom_function()
        if effect is _VIEW:
            return func(*args, **kwargs) if kwargs else func(*args)
        if effect is _OPERATORS and not (kwargs and kwargs.get("out") is not None):
            return self._record(about, func, args, kwargs or {})
        return self._pass(effect, func, args, kwargs or {}, in_function=False)

    def save(self, saved: Saved) -> None:
        if self._pending is not None:
            self._pending.append(saved)
        else:
            with _compat.no_function_modes():
                self.storages.bind_unrecorded(saved, by_custom_function=True)

    def _sources(self, about: Known, func: Any, args: tuple, kwargs: dict[str, Any]) -> Sources | None:
        signature = [func, about[2].read(), torch.is_grad_enabled()]
        if _compat.reroutes_operators():
            if (devices := _compat.default_devices()) is None:
                return None
            signature += settings.AUTOCAST.read(), devices
        sources = Sources(signature)
        try:
            self.storages.read(args, sources)
            if kwargs:
                signature.append(tuple(kwargs))
                self.storages.read(kwargs.values(), sources)
        except (NoSignature, Undescribable, RuntimeError):  # a sparse tensor has no storage
            return None
        return sources

    def _record(self, about: Known, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        sources = self._sources(about, func, args, kwargs)
        template = None if sources is None else self._template_for(signature := tuple(sources.signature))
        if sources is None or template is None:
            return self._decompose(about, func, args, kwargs, sources, None, ())
        if not template.operators:
            return func(*args, **kwargs)
        kept = self._kept(template)
        if (selection := template.selections.get(kept)) is None:
            selection = template.selections[kept] = template.select(kept)
        assert selection is not None
        if selection.hidden:
            return self._decompose(about, func, args, kwargs, sources, kept, selection.hidden)
        is_recorded = not (template.written or template.statistics) or self._before_writes(template, sources)
        states = template.draws_on and generators.default_source(template.draws_on).read()
        result, saves = self._call(func, args, kwargs)
        if is_recorded and len(saves) == len(template.saves):
            tensors = [*sources.tensors, *outputs_of(result), *[saved.tensor for saved in saves]]
            self._note(template, selection, sources.values + [None] * len(template.makers), tensors, saves, states)
        else:
            if is_recorded and saves:  # it was learnt under the saved-tensor hooks of other code
                _templates.pop(signature, None)
            self._bind_unrecorded(saves, by_custom_function=False)
        return result

    _template_for = _templates.get

    def _call(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[Any, list[Saved]]:
        saves: list[Saved] = []
        try:
            self._pending = saves
            return func(*args, **kwargs), saves
        except BaseException:
            for saved in saves:
                self.storages.hold_saved(saved)
            raise
        finally:
            self._pending = None

    def _before_writes(self, template: Template, sources: Sources) -> bool:
        """False if the call overwrites held contents. Then its results are held too, which saves a copy."""
        for slot in template.statistics:
            self.storages.release(sources.tensors[slot])
        is_recorded = True
        for slot in template.written:
            if not self.storages.before_write(sources.tensors[slot], sources.keys[slot]):
                self.storages.release(sources.tensors[slot])
                is_recorded = False
        return is_recorded

    def _decompose(
        self, about: Known, func: Any, args: tuple, kwargs: dict, sources: Sources | None, kept: Any, retain: Any
    ) -> Any:
        decomposer = self.decomposer(self.storages, sources, (about.settings, about.settings.read()), retain)
        with decomposer:
            result, saves = self._call(func, args, kwargs)
        with _compat.no_function_modes():
            tensors = decomposer.finish(result, [(saved.tensor, saved.version) for saved in saves])  # type: ignore[misc]
            template = decomposer.template
            if about.may_write and not template.operators:  # dispatch modes are switched off
                template.is_reusable = False
                for tensor in memory.tensor_arguments(args[:1], {}):
                    self.storages.drop_operator(tensor)
            if sources is not None and template.is_reusable and kept is None:
                if len(_templates) >= _MOST_TEMPLATES:
                    _templates.clear()
                _templates[tuple(sources.signature)] = template
            selection = template.select(self._kept(template) if kept is None else kept, has_retained=True)
            if selection is None or decomposer.overwrites_held:
                self._bind_unrecorded(saves, by_custom_function=False)
            else:
                self._note(template, selection, decomposer.values, tensors, saves, decomposer.states)
        return result

    def _kept(self, template: Template) -> int:
        """A bit for each slot that the policy keeps."""
        policy = self._policy
        if policy.names_modules:
            path, turns, kept = self._paths.get(id(_compat.calling_module(self._frame)), ""), self._turns, 0
            for operator in template.operators:
                turn = turns[place] = turns.get(place := (path, operator.facts.name), -1) + 1
                if operator.results:
                    kept |= policy.kept_results((*place, turn), operator.facts.kind) << operator.results[0].slot & (
                        (1 << operator.results[-1].slot + 1) - 1
                    )
        elif (kept := template.selections.get(policy)) is None:  # type: ignore[assignment]
            kept = sum(1 << slot for slot, maker in template.makers.items() if maker.facts.kind in policy.entries)
            template.selections[policy] = kept  # type: ignore[assignment]
        if template.draws_on is not None and threads.share_generator(template.draws_on):
            kept |= sum(1 << slot for slot, maker in template.makers.items() if maker.draws_on is not None)
        return kept

    def _note(
        self, template: Template, selection: Selection, slots: list, tensors: list, saves: list[Saved], states: Any
    ) -> None:
        """Give each slot that matters its value. `states` is the generator's, or one for each operator that draws."""
        storages = self.storages
        for slot, position, layout in selection.held:
            slots[slot] = storages.hold(tensors[position], layout)
        for slot, position, layout in selection.masks:
            storages.held.append(value := values.packed(tensors[position], layout))
            slots[slot] = value
        for operator, made in selection.steps:
            reads = [slots[slot] for slot in operator.reads]
            for read in reads:
                read.readers += 1
            self._order += 1
            for slot in made:
                value = slots[slot] = Value()
                value.operator, value.reads, value.order, value.slot = operator, reads, self._order, slot
                if operator.draws_on is not None:
                    value.state = states[operator] if type(states) is dict else states
            if len(made) > 1:
                siblings = [_ref(slots[slot]) for slot in made]
                for slot in made:
                    slots[slot].siblings = siblings
        for position, slot, layout in template.outputs:
            tensor = tensors[position]
            storages.cells[_ref(tensor.untyped_storage())] = slots[slot], _ref(tensor), layout, _version(tensor)
        for saved, how in zip(saves, template.saves):
            if type(how) is tuple:
                storages.bind(saved, slots[how[0]], how[1])
            else:
                self._bind_parts(saved, how, slots)

    def _bind_parts(self, saved: Saved, how: Any, slots: list) -> None:
        if type(how) is tuple:
            self.storages.bind(saved, slots[how[0]], how[1])
        elif type(how) is Parts:
            saved.parts, saved.assemble = _compat.flatten_subclass(saved.tensor)[0], how.assemble
            saved.tensor = None
            for name, part_how in how.parts.items():
                if part_how is not None:
                    part = Saved()
                    part.region, part.tensor, part.version = (
                        saved.region,
                        saved.parts[name],
                        _compat.version(saved.parts[name]),
                    )
                    self._bind_parts(part, part_how, slots)
                    saved.parts[name] = part
        else:
            self.storages.hold_saved(saved)

    def _bind_unrecorded(self, saves: list[Saved], *, by_custom_function: bool) -> None:
        with _compat.no_function_modes():
            for saved in saves:
                self.storages.bind_unrecorded(saved, by_custom_function=by_custom_function)

    def _pass(self, effect: Effect, func: Any, args: tuple, kwargs: dict[str, Any], *, in_function: bool) -> Any:
        """Run a call whose results are held if anything comes to need them."""
        storages = self.storages
        if kwargs.get("out") is not None:
            effect = Effect.UNKNOWN
        with _compat.no_function_modes():
            if effect is Effect.UNKNOWN or effect is _OPERATORS:
                for tensor in _compat.tree_leaves((args, kwargs)):
                    if isinstance(tensor, Tensor):
                        storages.release(tensor)
            elif effect is Effect.ADDRESS:  # a Function's kernels have been launched by the time that it returns
                storages.release(args[0], writes=False, for_good=not in_function)
            elif effect is Effect.EXPORTS:
                storages.release(args[0], for_good=True)
            elif effect is Effect.GETS_DATA:
                storages.alias(args[0])
            elif effect is Effect.SETS_DATA:
                if not storages.before_new_data(args[0]):
                    raise messages.data_assigned(self._name)
                storages.alias(args[1])
        result, saves = self._call(func, args, kwargs)
        if saves:
            self._bind_unrecorded(saves, by_custom_function=effect is not Effect.READS)
        if effect is Effect.ALLOCATES:
            storages.activations.update(memory.storages_of(result))
        elif effect is Effect.STORAGE:
            storages.watch(result)
        return result

    def _in_custom_function(self, about: Known, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Nothing is recorded here: a kernel that torch cannot see may write any tensor that the Function has."""
        effect = about.effect
        if effect is _OPERATORS and not (about.may_write or kwargs.get("inplace")):
            effect = Effect.READS
        result = self._pass(effect, func, args, kwargs, in_function=True)
        if effect is _VIEW or effect is Effect.READS:
            with _compat.no_function_modes():
                for tensor in outputs_of(result):
                    if isinstance(tensor, Tensor) and any(
                        key in self.storages.cells for key in memory.storages_of(tensor)
                    ):
                        self._seen_in_function.append(tensor)
        return result

    def _after_custom_function(self) -> None:
        seen, self._seen_in_function = self._seen_in_function, []
        with _compat.no_function_modes():
            for tensor in filter(_compat.comes_from_custom_function, seen):
                self.storages.drop_operator(tensor)
