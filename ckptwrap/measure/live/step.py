"""Follows a step that nobody surrounds, from a model's first call to the end of the last backward through it."""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ckptwrap import _compat
from ckptwrap.errors import is_out_of_memory
from ckptwrap.measure.graph import nodes_behind
from ckptwrap.measure.live.describing import ModelIndex, tensors_in
from ckptwrap.measure.meter import Meter, StorageMeter
from ckptwrap.measure.meter.backward import BackwardWatch
from ckptwrap.measure.meter.storages import remove_stopped_modes
from ckptwrap.snapshot import memory, optimizers

_MARK = "ckptwrap output"
_NOTHING = nullcontext()
_MOST_OUTSIDE_NODES = 64  # a loss is near backward's roots


class UnseenSpan(NamedTuple):
    """Memory that was allocated before the meter started, by the operators between two sequence numbers."""

    start: int
    stop: int
    nbytes: int
    is_even: bool  # backward frees it bit by bit, as against all at the end


class LiveCall:
    """One call of a model, from its forward until its backward has run or its graph is gone."""

    # Defaults, since most calls set few of these and every line here shows in a step's time.
    stop = sys.maxsize  # like `start`, a sequence number of its autograd nodes
    is_whole = False  # measured from its start
    unseen: Sequence[UnseenSpan] = ()
    unseen_bytes = 0
    is_reached = is_done = False  # by a backward; by one that frees its graph
    tail_bytes = tail_operators = 0  # the peak and the length of its tail, if that was followed
    times_overtaken = 0  # by a later call's backward
    token: Callable[[], Any] = type(None)  # alive for as long as its graph

    def __init__(self) -> None:
        self.start = _compat.next_sequence_number()
        self.outputs: dict[weakref.ref, int] = {}  # the bytes of each storage

    @functools.cached_property
    def account(self) -> Meter:
        """Its share of the step's memory, while that is measured."""
        return Meter()

    def estimate_unseen(self) -> None:
        """Set `unseen`, as the meter starts."""


class _Token:
    """The hook on a call's outputs."""

    def __init__(self, call: LiveCall, step: "LiveStep") -> None:
        self._call, self._step = call, step

    @_compat.skipped_by_compiler
    def __call__(self, _gradients: tuple) -> None:
        if not self._call.is_done and self._call not in self._step.reached:
            self._step.reached.append(self._call)


class Listener(Protocol):
    """Whoever owns a `LiveStep`."""

    def before_backward(self, calls: list[Any], outside: list[Any], retains_graph: bool) -> None:
        """It is known to reach these calls, through these nodes outside them."""

    def after_backward(self, calls: list[Any]) -> None:
        """It has ended, and has reached these."""

    def on_stop(self, step: "LiveStep") -> None:
        """No backward can come any more. It may be called from a finaliser, and more than once."""


class LiveStep:
    """The calls in flight, and a meter once `measure()` is called. Until `close()`, every backward goes through it.

    Unmeasured, it costs a hook on each call's outputs, and a dispatch mode in the tails that it is asked to follow.
    Measured, a dispatch mode stays on to the end of backward, also in the user's own code, where the loss may be.
    """

    def __init__(self, index: ModelIndex, listener: Listener) -> None:
        self.device, self._index, self._listener = index.device, index, listener
        self.calls: list[Any] = []
        self.reached: list[LiveCall] = []
        self.running: LiveCall | None = None
        self.meter: StorageMeter | None = None
        self.tail: tuple[LiveCall, StorageMeter] | None = None
        self.is_whole = self.has_backward = self.is_out_of_memory = self.has_failed = False
        self.allocator_bytes = 0  # a lower bound on the peak, from the allocator's own if that has risen
        self._counts = _compat.allocator_counts(self.device)
        self._failures = 0 if self._counts is None else self._counts.failures
        self._thread, self._handled = threading.get_ident(), id(sys.exc_info()[1])
        self._weight = index.first_trained()
        self._version, self._interval = 0, optimizers.now()
        self._is_in_backward = False
        remove_stopped_modes()
        self._surrounding = _compat.surrounded_backward.hold(self._around_backward)

    def would_miss(self, budget_bytes: int, gradient_bytes: int) -> bool:
        """Whether it could pass the budget without raising the allocator's peak, which a CPU does not even keep."""
        if self._counts is None:
            return True
        pending = gradient_bytes if self._weight is not None and self._weight.grad is None else 0
        return self._counts.peak_bytes - self._counts.current_bytes - pending > budget_bytes

    def follow_tail(self, call: LiveCall) -> None:
        """From now until `end_tail()`, which any backward and `measure()` call too."""
        if self.meter is None and self.tail is None:
            self.tail = call, StorageMeter(self.device, results_only=True)
            self.tail[1].start()

    def end_tail(self) -> None:
        if self.tail is not None:
            (call, meter), self.tail = self.tail, None
            meter.stop()
            call.tail_bytes, call.tail_operators = meter.finish(), meter.operator_count

    def measure(self) -> None:
        """From now on. What the calls in flight hold already is taken from their `unseen` and their outputs."""
        if self.meter is not None:
            return
        self.end_tail()
        meter = self.meter = StorageMeter(self.device)
        self.is_whole = not (self.calls or self.has_backward)
        for call in self.calls:
            call.estimate_unseen()
            self.update_unseen(call)
            meter.latest = call.account
            meter.notice([memory.bytes_of(storage) for key in call.outputs if (storage := key()) is not None])
        meter.account = None if self.running is None else self.running.account
        meter.start()

    def update_unseen(self, call: LiveCall, sequence_number: int = sys.maxsize) -> None:
        """Bring the meter in line with the call's `unseen`, for a backward that has got as far as this node."""
        left = 0
        for start, stop, nbytes, is_even in call.unseen:
            if start <= sequence_number:
                is_inside = is_even and sequence_number < stop
                left += nbytes * (sequence_number + 1 - start) // (stop - start) if is_inside else nbytes
        if self.meter is not None:
            self.meter.add(call.account, left - call.unseen_bytes)
            call.unseen_bytes = left

    def _set_mode(self, is_on: bool) -> None:
        if self.meter is not None:
            self.meter.mode.set_lowest(is_on)

    def begin(self, call: LiveCall) -> None:
        self.end_tail()
        self.calls.append(call)
        self.running, call.is_whole = call, self.meter is not None
        if self.meter is not None:
            self.meter.account = self.meter.latest = call.account
            self._set_mode(True)

    def follow(self, call: LiveCall, result: Any) -> list[Tensor]:
        """Have the call last as long as the graph behind the tensors in `result`. Returns those."""
        outputs = [tensor for tensor in tensors_in([result]) if tensor.requires_grad]
        # A write to a view replaces the view's node.
        nodes: set[Any] = {_compat.base(output).grad_fn or output.grad_fn for output in outputs}
        for node in nodes - {None}:
            if (token := call.token()) is None:
                call.token = weakref.ref(token := _Token(call, self), self._on_graph_freed)
            node.register_prehook(token)
            node.metadata[_MARK, id(self)] = True
        return outputs

    def end(self, call: LiveCall, result: Any) -> None:
        call.stop, self.running = _compat.next_sequence_number(), None
        self._version = 0 if self._weight is None else _compat.version(self._weight)
        for output in self.follow(call, result):
            if type(output) is Tensor and output.layout is torch.strided:
                storage = output.untyped_storage()
                call.outputs[weakref.ref(storage)] = storage.nbytes()
        if self._counts is not None:  # a library that tries out kernels survives some failures
            self._failures = _compat.allocator_counts(self.device).failures
        if self.meter is not None:
            self.meter.account = None

    def fail(self, error: BaseException) -> None:
        self.running, self.has_failed = None, True
        self.is_out_of_memory |= is_out_of_memory(error)

    def take_finished(self, *, abandon: bool = False) -> list[Any]:
        """Remove the calls whose backward has run or can no longer run, or with `abandon`, all."""
        if not all(call.is_reached for call in self.calls) and self._ran_out_of_memory():
            self.has_failed = self.is_out_of_memory = True
        if abandon or self.has_failed or self._has_been_updated():
            finished = self.calls[:]
        else:
            finished = [call for call in self.calls if call.is_done or call.token() is None]
        for call in finished:
            call.is_done = True
            if call.unseen:
                call.unseen = []
                self.update_unseen(call)
            self.calls.remove(call)
        return finished

    def _has_been_updated(self) -> bool:
        if self._weight is None:
            return False
        updated = self._interval.updated_since()
        is_stepped = bool(updated) and not updated.isdisjoint(memory.storages_of(self._weight))
        return is_stepped or _compat.version(self._weight) != self._version

    def _ran_out_of_memory(self) -> bool:
        """Since the last call ended, as in the loss. On a CPU only an error that is being handled tells."""
        if id(error := sys.exc_info()[1]) != self._handled and is_out_of_memory(error):
            return True
        return self._counts is not None and _compat.allocator_counts(self.device).failures > self._failures

    def _read_allocator(self) -> None:
        before, after = self._counts, _compat.allocator_counts(self.device)
        self._failures = after.failures
        if after.peak_bytes > before.peak_bytes:
            # What stays allocated is gradients and workspaces, which a budget leaves out.
            risen = after.peak_bytes - max(before.current_bytes, after.current_bytes)
            self.allocator_bytes = max(self.allocator_bytes, risen)

    def close(self) -> None:
        self._surrounding.release()
        self._listener.on_stop(self)
        self.end_tail()
        if self.meter is not None:
            self.meter.stop()

    @_compat.skipped_by_compiler
    def _on_graph_freed(self, _: weakref.ref) -> None:
        """It may be called anywhere, so the rest waits until the owner next looks."""
        if not (self.running or self._is_in_backward) and all(call.token() is None for call in self.calls):
            self.close()

    def _around_backward(self, roots: tuple, retains_graph: bool, run: Callable[[], Any]) -> Any:
        if threading.get_ident() == self._thread:  # under a dispatch mode, backward would sum gradients out of place
            self.end_tail()
        if self.running is not None:  # part of forward
            return run()
        nodes = [getattr(root, "grad_fn", None) or getattr(root, "node", None) for root in roots]
        if threading.get_ident() != self._thread and not any(
            (_MARK, id(self)) in n.metadata for n in nodes_behind(nodes)
        ):
            return run()
        self.end_tail()
        calls, outside = self._outside_of(nodes)
        self._is_in_backward, self.reached = True, []
        try:
            self._listener.before_backward(calls, outside, retains_graph)
            with _NOTHING if self.meter is None else self._watching_nodes(self.meter, nodes, retains_graph):
                del nodes, outside
                result = run()
        except BaseException as error:
            if calls or self.reached:
                self.fail(error)
                self._listener.after_backward([])
            raise
        finally:
            self._is_in_backward = False
        for call in self.reached:
            self.has_backward = call.is_reached = True
            call.is_done = not retains_graph
        if len(self.calls) > len(self.reached) > 0 and not retains_graph:
            for call in self.calls[: min(map(self.calls.index, self.reached))]:
                call.times_overtaken += 1
        if self.reached:  # an optimizer's step may follow, though calls are still in flight
            self._set_mode(False)
            if self._counts is not None:
                self._read_allocator()
        reached, self.reached = self.reached, []
        self._listener.after_backward(reached)
        return result

    def _outside_of(self, roots: list[Any]) -> tuple[list[LiveCall], list[Any]]:
        calls: dict[LiveCall, None] = {}
        outside: dict[Any, None] = {}
        pending = roots[:]
        for node in pending:
            if node is None or node in outside or hasattr(node, "variable"):
                continue
            number = _compat.sequence_number_of(node)
            if (call := next((call for call in self.calls if call.start <= number < call.stop), None)) is not None:
                calls[call] = None
            elif len(outside) < _MOST_OUTSIDE_NODES:
                outside[node] = None
                pending += [following for following, _ in node.next_functions]
        return [*calls], [*outside]

    def _watching_nodes(self, meter: StorageMeter, roots: list[Any], retains_graph: bool) -> ExitStack:
        before_node = functools.partial(self._before_node, retains_graph)
        # Under FSDP, what backward accumulates into is a temporary.
        watch = BackwardWatch(meter, roots, before_node, exempts_gradients=not self._index.is_sharded)
        if self._index.is_sharded:
            watch.callback(self._exempt_shards, meter)
        return watch

    def _exempt_shards(self, meter: StorageMeter) -> None:
        for weight in self._index.weights():
            if weight.grad is not None:
                meter.exempt_from_birth(weight.grad)

    def _before_node(self, retains_graph: bool, sequence_number: int) -> None:
        assert self.meter is not None
        self.meter.mark()  # for `exempt_from_birth`
        for call in self.calls:
            if call.unseen_bytes and not retains_graph and sequence_number < sys.maxsize:  # a leaf's is higher
                self.update_unseen(call, sequence_number)
            if call.start <= sequence_number < call.stop:
                self.meter.latest = call.account
