"""`DryRun`: the context in which models are built and steps run without memory."""

import functools
import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ckptwrap import _compat, contexts, offload
from ckptwrap.dry_run.running import assumptions, cuda, kernels
from ckptwrap.dry_run.running.hardware import Hardware
from ckptwrap.dry_run.running.isolation import Isolation
from ckptwrap.dry_run.running.memory import DryMemory, DryMeter
from ckptwrap.errors import CheckpointError
from ckptwrap.measure import host
from ckptwrap.measure.meter import Meter

_CPU = torch.device("cpu")
_EMPTY = (torch.ops.aten.empty.memory_format, torch.ops.aten.empty_strided.default)
_EXPORTS = (Tensor.tolist, Tensor.numpy, Tensor.__array__)  # they read values by no operator
_SIZES = (Tensor.__int__, Tensor.__index__)
_SETS_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_FREEZES = (Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
_MOVES = (
    _SETS_DATA,
    Tensor.set_,
    Tensor.t_,
    Tensor.transpose_,
    Tensor.squeeze_,
    Tensor.unsqueeze_,
)  # no kernel sees them
_WATCHED = {*_EXPORTS, *_SIZES, *_MOVES, *_FREEZES, Tensor.cuda, Tensor.pin_memory, Tensor.to, _compat.parse_to}
_REPLACED = (
    "build must make a new model, and cannot cast or replace the weights of one that was made before. Cast a teacher "
    "before calling estimate, or give a copy.deepcopy of it inside build: that takes no memory."
)
_one_at_a_time = threading.Lock()  # the generator's state and the compiler's stance are the process's


def all_weights() -> list[nn.Parameter]:
    """The weights of the whole process."""
    return [item for item in gc.get_objects() if issubclass(type(item), nn.Parameter)]


class DryRun:
    """Kernels that take no memory, for this thread while `running()`, and what the planner asks of their device."""

    def __init__(self, hardware: Hardware, isolation: Isolation) -> None:
        self.hardware, self.isolation, self.is_gpu = hardware, isolation, hardware.gpu is not None
        self.memory = isolation.new_memory(hardware.grain_bytes)
        self.kernels = kernels.DryKernels(hardware, self.memory, isolation)
        self._earlier_weights = {id(weight): weakref.ref(weight) for weight in all_weights()}
        self.meter, self.on_tier = Meter(), Meter()  # of the latest step
        self.host_costs = host.costs_on(_CPU)._replace(is_queued=self.is_gpu)
        self.tier_bandwidth = hardware.link_bandwidth()

    def was_made_earlier(self, weight: Tensor) -> bool:
        return self._earlier_weights.get(id(weight), type(None))() is weight

    def use_tier(self, tier: str | None) -> None:
        """Outside `running()`, since a disk's speed is measured on this machine's."""
        self.tier_bandwidth = min(self.hardware.link_bandwidth(), offload.bandwidth(tier or "cpu", _CPU))

    @property
    def seconds(self) -> float:
        """Predicted, of all kernels so far."""
        return self.kernels.seconds

    def new_meter(self) -> Meter:
        self.kernels.assumptions.begin_step()
        self.on_tier = Meter()
        self.meter = DryMeter(self.memory)
        return self.meter

    def room_on_tier(self, nbytes: int) -> "_CountedCopy":
        self.on_tier.change(nbytes)
        weakref.finalize(copy := _CountedCopy(self.memory), self.on_tier.change, -nbytes)
        return copy

    @contextmanager
    def running(self) -> Iterator[None]:
        """Enter it again after importing a package that brings operators of its own."""
        if contexts.state.dry_run is not None or _compat.fake_mode_is_on():
            raise ValueError("estimate makes its own tensors without memory. Call it outside any other fake mode.")
        with _one_at_a_time, ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng(devices=[]))
            stack.enter_context(torch.compiler.set_stance("force_eager"))  # compiled kernels would really run
            stack.enter_context(_compat.default_device_restored())
            stack.callback(setattr, contexts.state, "dry_run", None)
            contexts.state.dry_run = self
            if self.is_gpu:
                stack.enter_context(_compat.cpu_standing_for_cuda())
            calls = stack.enter_context(_DryCalls(self))
            stack.enter_context(_compat.surrounded_backward.hold(calls.around_backward))
            self.isolation.hold(_table().patch)  # registering takes a tenth of a second
            stack.enter_context(_table().in_force())
            try:
                yield
            except (AssertionError, RuntimeError) as error:
                if not any(
                    words in str(error) for words in ("not compiled with CUDA", "no NVIDIA driver", "No CUDA GPUs")
                ):
                    raise
                remedy = (
                    "Leave out device_map, and calls of torch.cuda" if self.is_gpu else "Name a GPU to estimate for"
                )
                raise CheckpointError(f"{assumptions.place_of(error)} needs a real GPU. {remedy}.") from error


class _CountedCopy:
    """Room on a tier that nothing is written to. It is its own transfer, which is over at once."""

    can_fail = False

    def __init__(self, memory: DryMemory) -> None:
        self._memory = memory

    def write(self, _source: Tensor) -> "_CountedCopy":
        return self

    def read(self, target: Tensor) -> "_CountedCopy":
        self._memory.lose_values(target)
        return self

    def finish(self) -> None:
        pass


class _DryCalls(TorchFunctionMode):
    """The function mode for what no kernel sees: values that leave torch, and a GPU's name for the device."""

    only_sets_device = True

    def __init__(self, run: DryRun) -> None:
        self._run = run
        self.device = "dry", run.hardware.gpu  # so that no other run uses what is learnt here of a call's operators

    def around_backward(self, _roots: tuple, _retains_graph: bool, run: Callable[[], Any]) -> Any:
        """`backward` is a call that has passed through this mode, which is then off."""
        with self if contexts.state.dry_run is self._run else nullcontext():
            return run()

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if func not in _WATCHED and not (kwargs and "device" in kwargs):
            return func(*args, **kwargs) if kwargs else func(*args)
        run, kwargs = self._run, kwargs or {}
        if (func == _SETS_DATA or func in _FREEZES) and run.was_made_earlier(args[0]):
            run.isolation.note_reached(args[0])
            if func == _SETS_DATA and args[1] is not args[0]:  # Module.to assigns even a weight that stays
                raise ValueError(_REPLACED)
        if func in _MOVES:
            run.isolation.before_change(args[0], of_contents=False)
        if (func in _EXPORTS or func in _SIZES) and type(args[0]) in (Tensor, torch.nn.Parameter) and args[0].is_cpu:
            if not run.memory.has_values(args[0]):
                assumptions.refuse("an integer" if func in _SIZES else "a tensor's contents")
            run.kernels.use(args[0])
            if func in (Tensor.numpy, Tensor.__array__):  # the array can be written
                run.isolation.before_change(args[0], of_contents=True)
        elif run.is_gpu:
            if func is Tensor.cuda or func is Tensor.pin_memory:
                return args[0]
            if func is Tensor.to or func is _compat.parse_to:
                args = (*map(_on_the_cpu, args),)
            if "device" in kwargs:
                kwargs = kwargs | {"device": _on_the_cpu(kwargs["device"])}
        return func(*args, **kwargs)


def _on_the_cpu(device: Any) -> Any:
    is_gpu = type(device) is int or (isinstance(device, (str, torch.device)) and str(device).startswith("cuda"))
    return _CPU if is_gpu else device


@functools.cache
def _table() -> _compat.KernelTable:
    table = _compat.KernelTable(lambda *call: contexts.state.dry_run.kernels.run(*call), kernels.is_replaced)
    table.intercept(_EMPTY, _empty)
    table.intercept([torch.ops.aten.lift_fresh.default], _constant)
    table.intercept(cuda.operators_that_differ(), _as_on_the_device)
    return table


def _empty(func: Any, args: tuple, kwargs: dict[str, Any], proceed: Callable[..., Any]) -> Any:
    is_dense_on_cpu = (kwargs.get("device") or _CPU).type == "cpu" and kwargs.get("layout") in (None, torch.strided)
    if not is_dense_on_cpu or _compat.dispatch_mode_is_next():
        return proceed()
    return contexts.state.dry_run.kernels.empty(func, args, kwargs)


def _constant(_func: Any, args: tuple, _kwargs: dict[str, Any], proceed: Callable[..., Any]) -> Any:
    """`torch.tensor` allocates unseen, and then calls this."""
    if args[0].is_cpu and args[0].untyped_storage().resizable():  # else it is NumPy's
        contexts.state.dry_run.memory.count(args[0])
    return proceed()


def _as_on_the_device(func: Any, args: tuple, kwargs: dict[str, Any], proceed: Callable[..., Any]) -> Any:
    gpu = contexts.state.dry_run.hardware.gpu
    return proceed() if gpu is None else cuda.run(gpu, func, args, kwargs, proceed)
