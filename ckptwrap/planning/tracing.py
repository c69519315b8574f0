"""Records a step as a `Trace`. Blocks run checkpointed meanwhile, so the step need not fit unwrapped."""

import collections
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ckptwrap import _compat, contexts
from ckptwrap.engine import keep, memory, operators
from ckptwrap.engine.habits import habits_of
from ckptwrap.engine.recorder import Cell, Recorder
from ckptwrap.engine.region import Options, Region
from ckptwrap.engine.tape import Saved, Tape
from ckptwrap.engine.values import Step
from ckptwrap.planning import clock
from ckptwrap.planning.meter import Meter
from ckptwrap.planning.trace import NEVER, Call, Operator, Outside, Result, Save, Trace
from ckptwrap.wrapper import Checkpointing, recordable_paths, stands_aside


class Tracer:
    def __init__(self, model: nn.Module, meter: Meter, device: torch.device) -> None:
        self.meter = meter
        self.calls: list[Call] = []
        self.is_open, self.is_recomputing = True, False
        self.ddp: nn.Module | None = None  # one that the step turned out to run under
        self._paths = {id(module): path for path, module in model.named_modules()}
        self.device = device
        self._has_children = {path: any(True for _ in module.children()) for path, module in model.named_modules()}
        self._outside: list[Outside] = []
        self._by_storage: dict[int, Outside] = {}
        self._watches: list[weakref.ref] = []
        self._timings: dict[Hashable, list[tuple[Operator | None, Callable[[], float]]]] = collections.defaultdict(list)
        self._opaque_timings: list[tuple[Call, Callable[[], float]]] = []
        self._inputs: list[_Input] = []
        self._outputs: list[weakref.ref] = []  # storages, of the latest call
        self._outside_flops = self._backward_start = 0

    def mark(self) -> int:
        return self.meter.mark() if self.is_open else NEVER

    def note_death(self, storage: torch.UntypedStorage, record: Any) -> None:
        reference = weakref.ref(self)

        def died(_: weakref.ref) -> None:
            if record.died == NEVER and (tracer := reference()) is not None:
                # A recomputation stays one interval, since its footprint is worked out, not measured.
                record.died = tracer.meter.now if tracer.is_recomputing else tracer.mark()

        self._watches.append(weakref.ref(storage, died))

    def pool(self, func: Any, args: Any, operator: Operator | None, seconds: Callable[[], float]) -> None:
        shapes = tuple((arg.dtype, arg.shape) for arg in args if isinstance(arg, Tensor) and not arg.is_nested)
        self._timings[func, shapes].append((operator, seconds))

    def run_block(self, how: Checkpointing, module: nn.Module, forward: Callable, args: tuple, kwargs: dict) -> Any:
        self.ddp = self.ddp or _compat.active_ddp()
        call = Call(how.path, type(module).__name__, self.mark(), submodules=sum(1 for _ in module.modules()))
        self.calls.append(call)
        inputs = self._note_inputs(call, args, kwargs)
        if (paths := recordable_paths(module)) is None:
            result = self._run_opaque(call, how, module, forward, args, kwargs)
        else:
            policy = keep.policy_for(how.keep or frozenset())
            recorder = _TracingRecorder(self, call, how.name_for(module), paths, policy, habits_of(module))
            tape = _TracingTape(recorder, Options(copy_inputs=how.copy_inputs), inputs)
            result = tape.run(forward, (module, *args), kwargs)
            recorder.conclude(result)
        outputs = result if type(result) in (tuple, list) else [result]
        self._outputs = [weakref.ref(t.untyped_storage()) for t in outputs if type(t) is Tensor and t.grad_fn]
        call.end = self.mark()
        return result

    def _note_inputs(self, call: Call, args: tuple, kwargs: dict[str, Any]) -> dict[int, "_Input"]:
        inputs = {}
        direct = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, Tensor)]
        for tensor in memory.dense_tensors((args, kwargs)):
            storage = tensor.untyped_storage()
            follows = any(output() is storage for output in self._outputs) and any(tensor is arg for arg in direct)
            inputs[id(storage)] = _Input(call, storage.nbytes(), follows)
            self.note_death(storage, inputs[id(storage)])
        self._inputs += inputs.values()
        return inputs

    def _run_opaque(
        self, call: Call, how: Checkpointing, module: nn.Module, forward: Any, args: Any, kwargs: Any
    ) -> Any:
        call.is_opaque = True
        call.saves.append(save := Save(None, 0))

        def report(nbytes: int) -> None:
            call.opaque_bytes = nbytes

        options = Options(copy_inputs=how.copy_inputs, around_replay=_MarkReplay(self, save), report_bytes=report)
        run = Region(how.name_for(module), options).run
        result, seconds = clock.timed(
            self.device, run, (forward, (module, *args), kwargs, module), {}, is_operator=False
        )
        self._opaque_timings.append((call, seconds))
        return result

    @contextmanager
    def forward(self) -> Iterator[None]:
        with _OutsideBlocks(self):
            yield
        self._backward_start = self.mark()

    def run_outside(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        born = self.mark()
        result, seconds = clock.timed(self.device, func, args, kwargs)
        self.pool(func, args, None, seconds)
        self._outside_flops += _compat.flops_of(func, args, kwargs, result)
        inputs = {id(tensor.untyped_storage()): tensor for tensor in memory.dense_tensors((args, kwargs))}
        path = self._paths.get(id(_compat.calling_module(None)))
        for tensor in memory.dense_tensors(result):
            if id(storage := tensor.untyped_storage()) not in inputs:
                sources = (
                    self._by_storage.get(key) for key, source in inputs.items() if source.numel() <= 2 * tensor.numel()
                )
                source = max(
                    (item for item in sources if item and item.died == NEVER),
                    key=lambda item: item.nbytes,
                    default=None,
                )
                if path and not self._has_children[path]:
                    owner = f"the output of '{path}'"
                elif source is not None and source.nbytes >= storage.nbytes() // 4:
                    owner = source.owner
                else:
                    owner = f"a result of {operators.facts_of(func).name}" + (f" in '{path}'" if path else "")
                self._outside.append(Outside(owner, storage.nbytes(), born))
                self._by_storage[id(storage)] = self._outside[-1]
                self.note_death(storage, self._outside[-1])
        return result

    def finish(self) -> Trace:
        self.is_open = False
        self._watches.clear()
        self.meter.finish()
        peaks, levels = self.meter.peaks, self.meter.levels
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        for call, read in self._opaque_timings:
            call.opaque_seconds = read()
        seconds = sum(call.opaque_seconds for call in self.calls)
        for timings in self._timings.values():  # one timing is noise, and the first is cold
            typical = sorted(read() for _, read in timings)[(len(timings) - 1) // 3]
            seconds += typical * len(timings)
            for operator, _ in timings:
                if operator is not None:
                    operator.seconds = typical
        for call in self.calls:
            for operator in call.operators:
                made = sum(call.results[index].nbytes for index in operator.results if not operator.overwrites)
                operator.scratch_bytes = max(0, peaks[operator.time] - levels[operator.time - 1] - made)
        for item in self._inputs:
            item.credit()
        flops = self._outside_flops + sum(operator.flops for call in self.calls for operator in call.operators)
        launch = clock.launch_seconds(self.device)
        return Trace(self.calls, self._outside, peaks, levels, self._backward_start, seconds, flops, launch)


@dataclass
class _Input:
    call: Call
    nbytes: int
    follows: bool
    is_saved: bool = False
    died: int = NEVER

    def credit(self) -> None:
        """Count it for its call if it died in that call's backward, for then nothing else held it."""
        call = self.call
        opened = [save for save in call.saves if save.opened != NEVER]
        if opened and min(s.opened for s in opened) <= self.died <= max(s.released for s in opened) < NEVER:
            call.input_bytes += self.nbytes
            call.unsaved_input_bytes += 0 if self.is_saved or call.is_opaque else self.nbytes
            call.linked_bytes = call.linked_bytes or (self.nbytes if self.follows else 0)


@dataclass(frozen=True)
class Traced:
    """The behaviour of a block while it is traced."""

    tracer: Tracer
    how: Checkpointing

    @_compat.never_compiled
    def call(self, module: nn.Module, forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        if not torch.is_grad_enabled() or stands_aside() or contexts.state.checkpointing:
            return forward(module, *args, **kwargs)
        return self.tracer.run_block(self.how, module, forward, args, kwargs)


class _MarkReplay:
    def __init__(self, tracer: Tracer, save: Save) -> None:
        self._tracer, self._save = tracer, save

    def __enter__(self) -> None:
        self._save.opened = min(self._save.opened, self._tracer.mark())

    def __exit__(self, *_: object) -> None:
        self._save.released = self._tracer.mark()


class _OutsideBlocks(_compat.DispatchMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    @_compat.untraced
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if contexts.state.checkpointing or types or operators.facts_of(func).is_view:
            return func(*args, **(kwargs or {}))
        return self._tracer.run_outside(func, args, kwargs or {})


class _TracingRecorder(Recorder):
    def __init__(self, tracer: Tracer, call: Call, *args: Any) -> None:
        super().__init__(*args)
        self.tracer, self.call = tracer, call
        self._held: dict[int, tuple[weakref.ref, weakref.ref]] = {}  # storage and value
        self._storages: dict[int, weakref.ref] = {}

    def execute(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self._time = self.tracer.mark()
        result, self._seconds = clock.timed(self.tracer.device, func, args, kwargs)
        self.tracer.mark()
        return result

    def recorded(self, key: keep.Key, step: Step, repeatable: bool, made: list[Cell], call: tuple) -> None:
        args, kwargs, result = call
        facts, results, name = operators.facts_of(step.func), self.call.results, keep.name_of(key)
        made = [cell for cell in made if not cell.external]
        overwrites = []
        for position, cell in enumerate(made):
            value, storage = cell.value, cell.storage()
            assert storage is not None
            if cell.was_written:
                for index in [index for index, known in self._storages.items() if known() is storage]:
                    del self._storages[index]
                    self._held.pop(index, None)
                    results[index].died, results[index].overwritten = self._time, True
                    overwrites.append(index)
            label = f"{name}.{position}" if len(made) > 1 else name
            results[value.index] = Result(label, value.nbytes, len(self.call.operators))
            if facts.is_mask:
                results[value.index].packed_bytes = -(-value.nbytes // (8 * args[0].element_size()))
            if cell.holder is not None or value.packed is not None:
                self.call.kept |= {value.index}
            if cell.holder is not None:
                self._held[value.index] = cell.storage, weakref.ref(value)
            self._storages[value.index] = cell.storage
            self.tracer.note_death(storage, results[value.index])
        operator = Operator(
            name,
            facts.kind,
            self._time,
            [value.index for value in step.reads if value.index in results],
            [cell.value.index for cell in made],
            overwrites,
            repeatable,
            _compat.flops_of(step.func, args, kwargs, result),
            sum(tensor.nbytes for tensor in (*args, result) if isinstance(tensor, Tensor) and memory.is_dense(tensor)),
        )
        self.call.operators.append(operator)
        self.tracer.pool(step.func, args, operator, self._seconds)

    def conclude(self, output: Any) -> None:
        """A held storage outlived its use in forward, so when forward let go of it has to be inferred."""
        returned = {id(tensor.untyped_storage()) for tensor in memory.dense_tensors(output)}
        for index, reference in self._storages.items():
            self.call.results[index].is_output = id(reference()) in returned
        last_use = {index: op.time + 1 for op in self.call.operators for index in (*op.results, *op.reads)}
        for index, (reference, value) in self._held.items():
            own = value() is not None  # then the tape has a tensor on it
            if (storage := reference()) is None or _compat.tensors_on(storage) <= own:
                self.call.results[index].died = last_use[index]


class _TracingSaved(Saved):
    __slots__ = ("record",)
    record: Save

    def __del__(self) -> None:
        self.record.released = self.tape.tracer.mark()  # type: ignore[attr-defined]


class _TracingTape(Tape):
    saved_type = _TracingSaved

    def __init__(self, recorder: _TracingRecorder, options: Options, inputs: dict[int, _Input]) -> None:
        super().__init__(recorder, options)
        self.tracer, self._call, self._inputs = recorder.tracer, recorder.call, inputs
        self._traced: list[weakref.ref] = []

    def save(self, tensor: Tensor) -> Saved:
        saved: Any = super().save(tensor)
        saved.record = Save(None, len(self._call.operators))
        self._call.saves.append(saved.record)
        self._traced.append(weakref.ref(saved))
        if memory.is_dense(tensor) and (item := self._inputs.get(id(tensor.untyped_storage()))) is not None:
            item.is_saved = True
        return saved

    def run(self, function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        result = super().run(function, args, kwargs)
        for saved in (reference() for reference in self._traced):
            if saved is not None and saved.value is not None and saved.value.index in self._call.results:
                saved.record.result = saved.value.index
        return result

    def open(self, saved: Any) -> Tensor:
        saved.record.opened = min(saved.record.opened, self.tracer.mark())
        self.tracer.is_recomputing = True
        try:
            return super().open(saved)
        finally:
            self.tracer.is_recomputing = False
            self.tracer.mark()
