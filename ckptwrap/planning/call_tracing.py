"""Traces one call of a block: its operators, what they make, what autograd saves, and what could be recomputed.

The engine's own recorder runs beside it, holding nothing, so that the rules for what repeats are written once.
"""

import collections
import functools
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ckptwrap import _compat, contexts
from ckptwrap.engine import messages, operators
from ckptwrap.engine.calls import keep, templates
from ckptwrap.engine.calls.decomposition import Decomposer, outputs_of
from ckptwrap.engine.calls.recorder import Recorder
from ckptwrap.engine.calls.storages import Cell, Key, Storages
from ckptwrap.engine.calls.submodules import Submodules
from ckptwrap.engine.calls.values import Value
from ckptwrap.engine.forward.region import Region, open_handle
from ckptwrap.engine.options import Options
from ckptwrap.planning.trace import NEVER, Call, Operator, Result, Save
from ckptwrap.snapshot import memory
from ckptwrap.wrapper import Checkpointing


class StepTracer(Protocol):
    current: Any
    is_replaying: bool

    def mark(self) -> int: ...
    def note_death(self, storage: torch.UntypedStorage, record: Any) -> None: ...
    def execute(self, func: Any, args: Any, kwargs: dict[str, Any], operator: Operator | None) -> tuple[Any, int]: ...


class _TracedSave:
    """`held` is a region's handle, or a tensor with its version and the call's inputs."""

    def __init__(self, step: StepTracer, call: Call, records: list[Save], held: Any) -> None:
        self.step, self.call, self.records, self.held = step, call, records, held

    def __del__(self) -> None:
        now = self.step.mark()
        for record in self.records:
            record.released = now


@_compat.untraced
def _open(saved: _TracedSave) -> Tensor:
    step, now = saved.step, saved.step.mark()
    for record in saved.records:
        record.opened = min(record.opened, now)
    try:
        if type(saved.held) is tuple:
            if _compat.version(saved.held[0]) != saved.held[1]:
                raise messages.saved_tensor_changed(f"'{saved.call.block}'")
            return saved.held[0]
        if saved.held.tensor is None:
            step.is_replaying, saved.call.replayed_at = True, min(saved.call.replayed_at, now)
        return open_handle(saved.held)
    finally:
        step.is_replaying = False
        step.mark()


class CallTracer:
    def __init__(self, step: StepTracer, call: Call, module: nn.Module, inputs: set[Key]) -> None:
        self._step, self.call, self._module, self._inputs = step, call, module, inputs
        self._submodules = Submodules.of(module)
        call.is_recordable = self._submodules.obstacle is None
        self.saved_inputs: set[Key] = set()
        self.is_decomposing = False
        self._recorder: Recorder | None = None
        self._frame: Any = None
        self._contents: dict[Key, int] = {}  # the result that each storage holds now
        self._saves: dict[int, list[Save]] = collections.defaultdict(list)  # by result
        self._held: dict[Key, int] = {}  # storages that forward still uses, and how many tensors we have on each
        self._adopted: list[int] = []
        self._turns: collections.Counter[tuple] = collections.Counter()

    def run(self, how: Checkpointing | None, forward: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Replayed whole, or with `how=None` keeping its activations."""
        call, args, state = self.call, (self._module, *args), contexts.state
        name = Checkpointing(path=call.block).name_for(self._module)
        try:
            state.recording = True  # so that checkpointed calls within stand aside, in the replay too
            region = Region(
                name, Options(copy_inputs=bool(how and how.copy_inputs)), forward, args, kwargs, self._module
            )
            call.is_replayable = region.snapshot.obstacle is None
            history, traced = region.snapshot.history, functools.partial(self._forward, name, forward)
            if how is None or not call.is_replayable or region.snapshot.is_lazy:
                del region
                inputs = [tensor.detach() for tensor in memory.tensor_arguments(args, kwargs)]
                result = traced(lambda tensor: (tensor, _compat.version(tensor), inputs), *args, **kwargs)
            else:
                result = region.run(functools.partial(traced, region.save), args, kwargs)
                call.is_dropped, call.stops_early = region.is_dropped, region.may_stop_early
            call.has_counters = history.has_counters
        finally:
            state.recording = False
        self._conclude(result)
        return result

    def _forward(self, name: str, forward: Callable, hold: Callable, /, *args: Any, **kwargs: Any) -> Any:
        self._frame, self._step.current = _compat.current_frame(), self
        with ExitStack() as stack:
            stack.callback(self._end_forward)
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(functools.partial(self._save, hold), _open))
            if self.call.is_recordable:
                storages = _ObservingStorages(self, memory.tensor_arguments(args, kwargs))
                stack.callback(storages.close)
                self._recorder = _ObservingRecorder(self, name, storages)
                stack.callback(self._recorder.close)
                stack.enter_context(self._recorder)
            return forward(*args, **kwargs)

    def _end_forward(self) -> None:
        self._frame = self._step.current = self._recorder = None
        self._note_what_only_we_hold()

    def run_operator(self, facts: operators.Facts, args: Any, kwargs: dict[str, Any]) -> Any:
        call, step = self.call, self._step
        self._note_what_only_we_hold()
        path = self._submodules.paths.get(id(_compat.calling_module(self._frame)), "")
        # Turns are counted as the recorder counts them. What it does not take apart has turns of its own.
        place = path, facts.name if self.is_decomposing or not call.is_recordable else f"{facts.name} (held)"
        name = keep.name_of((*place, self._turns[place]))
        self._turns[place] += 1
        arguments = memory.dense_tensors(memory.tensor_arguments(args, kwargs))
        operator = Operator(name, facts.kind, step.mark(), [], [], [], False, 0, 0)
        result, operator.flops = step.execute(facts.operator, args, kwargs, operator)
        step.mark()
        returned = [tensor for tensor in outputs_of(result) if isinstance(tensor, Tensor) and memory.is_dense(tensor)]
        operator.moved_bytes = sum(tensor.nbytes for tensor in (*arguments, *returned[:1]))
        given = {weakref.ref(tensor.untyped_storage()) for tensor in arguments}
        made = [key for tensor in returned if (key := weakref.ref(tensor.untyped_storage())) not in given]
        written = [key for tensor in facts.written(args, kwargs) for key in memory.storages_of(tensor)]
        keys = list(dict.fromkeys([*made, *(key for key in written if key in self._contents)]))
        call.operators.append(operator)
        for number, key in enumerate(keys):
            self._new_result(key, f"{name}.{number}" if len(keys) > 1 else name)
        return result

    def _new_result(self, key: Key, name: str) -> int:
        """Of the last operator. What autograd saved is the storage, so that follows."""
        call, index, storage = self.call, len(self.call.results), key()
        assert storage is not None
        operator = call.operators[-1]
        call.results[index] = Result(name, storage.nbytes(), len(call.operators) - 1)
        operator.results.append(index)
        if (old := self._contents.get(key)) is not None:
            call.results[old].died, call.results[old].overwritten = operator.time, True
            operator.overwrites.append(old)
            self._saves[index] = self._saves.pop(old, [])
        self._contents[key] = index
        self._step.note_death(storage, call.results[index])
        return index

    def adopt(self, key: Key) -> int:
        """Something that no operator shows has made or changed this storage's contents."""
        self.call.operators.append(Operator("", "other", self._step.mark(), [], [], [], False, 0, 0))
        return self._new_result(key, "")

    def result_in(self, key: Key) -> int | None:
        return self._contents.get(key)

    @_compat.untraced
    def _save(self, hold: Callable[[Tensor], Any], tensor: Tensor) -> _TracedSave:
        if self._recorder is not None:
            self._recorder.save(tensor)
        with _compat.no_function_modes():
            keys = [] if memory.is_weight(tensor) else memory.storages_of(tensor)
            self.saved_inputs.update(self._inputs.intersection(keys))
            keys = [key for key in keys if key not in self._inputs]
            before = [_compat.tensors_on(key()) for key in keys]  # type: ignore[arg-type]
            alias = tensor if memory.is_weight(tensor) else tensor.detach()
            records = [Save(None, len(self.call.operators)) for _ in keys or [None]]
            for key, count, record in zip(keys, before, records):
                if key not in self._contents:
                    self._adopted.append(self.adopt(key))
                self._held[key] = self._held.get(key, 0) + _compat.tensors_on(key()) - count  # type: ignore[arg-type]
                self._saves[self._contents[key]].append(record)
            self.call.saves += records
            return _TracedSave(self._step, self.call, records, hold(alias))

    def _note_what_only_we_hold(self) -> None:
        """The recorder would have let go of those, so that is when they count as dead."""
        for key, own in list(self._held.items()):
            if (storage := key()) is None or _compat.tensors_on(storage) <= own:
                del self._held[key]
                if (result := self.call.results[self._contents[key]]).died == NEVER:
                    result.died = self._step.mark()

    def _conclude(self, output: Any) -> None:
        results = self.call.results
        for tensor in memory.tensor_arguments((output,), {}):
            for key in memory.storages_of(tensor):
                if (index := self._contents.get(key)) is not None:
                    results[index].is_output = True
        for index in self._adopted:
            if results[index].died == NEVER and not results[index].is_output:  # a buffer or the like
                results[index].nbytes = 0
        for index, records in self._saves.items():
            for record in records:
                record.result = index


class _ObservingStorages(Storages):
    def __init__(self, tracer: CallTracer, arguments: list[Tensor]) -> None:
        super().__init__(arguments)
        self._tracer = tracer

    def cell_for(self, tensor: Tensor, key: Key) -> Cell:
        cell = super().cell_for(tensor, key)
        if cell[0].is_activation and key not in self.arguments and self._tracer.result_in(key) is None:
            self._tracer.adopt(key)
        cell[0].tensor = None
        return cell

    def hold(self, tensor: Tensor, layout: Any) -> Value:
        return Value()

    def _forget(self, tensor: Tensor, key: Key, version: int | None) -> Value | None:
        value = super()._forget(tensor, key, version)
        if value is not None and value.operator is not None:
            self._tracer.adopt(key)
        return value


class _ObservingDecomposer(Decomposer):
    """Links each operator of the template to the trace's."""

    def __init__(self, tracer: CallTracer, *args: Any) -> None:
        super().__init__(*args)
        self._tracer = tracer
        self._reads: list[int | None] = []
        self.traced: dict[templates.Operator, tuple[Operator, list[int]]] = {}

    def __enter__(self) -> Any:
        self._tracer.is_decomposing = True
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        self._tracer.is_decomposing = False
        super().__exit__(*error)

    def _slot_of(self, tensor: Tensor) -> int:
        slot = super()._slot_of(tensor)
        self._reads.append(self._tracer.result_in(weakref.ref(tensor.untyped_storage())))
        return slot

    def _after(self, operator: templates.Operator, result: Any, written: list[Tensor]) -> None:
        super()._after(operator, result, written)
        reads, self._reads = [index for index in self._reads if index is not None], []
        if operator.is_repeatable:
            self.traced[operator] = self._tracer.call.operators[-1], reads


class _ObservingRecorder(Recorder):
    """It takes every call apart, keeps nothing by choice, and marks the operators that the engine could run again."""

    def __init__(self, tracer: CallTracer, name: str, storages: Storages) -> None:
        super().__init__(name, keep.policy_for(frozenset()), {}, storages, None)
        self._tracer = tracer
        self._last: Any = None

    def decomposer(self, *args: Any) -> Decomposer:  # type: ignore[override]
        self._last = _ObservingDecomposer(self._tracer, *args)
        return self._last

    def _template_for(self, signature: tuple) -> None:  # type: ignore[override]
        return None

    def _decompose(self, *args: Any) -> Any:
        try:
            return super()._decompose(*args)
        finally:
            self._last = None

    def _note(self, template: templates.Template, selection: templates.Selection, *args: Any) -> None:
        super()._note(template, selection, *args)
        results = self._tracer.call.results
        for operator, (traced, reads) in self._last.traced.items():
            traced.repeatable, traced.reads = True, reads
            for (slot, layout, _), index in zip(operator.results, traced.results):
                results[index].is_keepable = slot in template.places
                if template.noise_of(slot) is not None:
                    results[index].is_keepable = True
                    results[index].packed_bytes = -(-results[index].nbytes // (8 * layout.dtype.itemsize))
