"""The states of random generators, noted before a forward and put back for its replay."""

import functools
import random
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from ckptwrap import _compat

EXPLICIT_TYPES = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator)


class Source(NamedTuple):
    """A random generator. `read` returns the same object for as long as it can tell that the state is unchanged."""

    name: str
    read: Callable[[], Any]
    write: Callable[[Any], Any]


def _torch_source(name: str, read: Callable[[], torch.Tensor], write: Callable[[torch.Tensor], Any]) -> Source:
    last = b""

    def as_bytes() -> bytes:
        nonlocal last
        state, known = read(), last
        window = _compat.window_on(state)
        if not (len(known) == len(window) and known.startswith(window)):
            known = last = window.raw
        return known

    def from_bytes(state: bytes) -> None:
        with _compat.no_dispatch_modes(), _compat.no_function_modes():
            write(torch.frombuffer(bytearray(state), dtype=torch.uint8))

    return Source(name, as_bytes, from_bytes)


_last_read: tuple[tuple | None, Any] = None, None


def _read_interpreter() -> Any:
    global _last_read
    known = _last_read
    if (fingerprint := _compat.interpreter_fingerprint(known[0])) is not known[0]:
        known = _last_read = fingerprint, (random.getstate(), np.random.get_state(legacy=False))
    return known[1]


def _write_interpreter(states: Any) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])


_HOST = torch.device("cpu")
_CPU = _torch_source("torch", torch.default_generator.get_state, torch.default_generator.set_state)
_INTERPRETER = Source("random and numpy.random", _read_interpreter, _write_interpreter)


@functools.cache
def default_source(device: torch.device) -> Source:
    if device.type in ("cpu", "meta"):
        return _CPU
    backend = torch.get_device_module(device)
    return _torch_source(
        f"torch ({device})", lambda: backend.get_rng_state(device), lambda state: backend.set_rng_state(state, device)
    )


def explicit_source(name: str, generator: Any) -> Source | None:
    if isinstance(generator, torch.Generator):
        return _torch_source(name, generator.get_state, generator.set_state)
    if isinstance(generator, random.SystemRandom):
        return None  # this generator has no state
    if isinstance(generator, random.Random):
        return Source(name, generator.getstate, generator.setstate)
    if isinstance(generator, np.random.RandomState):
        return Source(name, lambda: generator.get_state(legacy=False), generator.set_state)
    bits = getattr(generator, "bit_generator", generator)
    return Source(name, lambda: bits.state, lambda state: setattr(bits, "state", state))


def global_sources(devices: Iterable[torch.device], *, of_torch: bool = True) -> list[Source]:
    """The global generators that a forward on these devices can draw from."""
    if not of_torch:
        return [_INTERPRETER]
    accelerators = set()
    for device in devices:
        if device != _HOST and device.type not in ("cpu", "meta"):
            accelerators.add(device)
    if torch.cuda.is_initialized():
        accelerators.add(torch.device("cuda", torch.cuda.current_device()))
    if not accelerators:
        return [_CPU, _INTERPRETER]
    return [_CPU, _INTERPRETER, *map(default_source, sorted(accelerators, key=str))]


def read_states(sources: Iterable[Source]) -> list:
    return [source.read() for source in sources]


def write_states(sources: Iterable[Source], states: list) -> None:
    for source, state in zip(sources, states):
        if source.read() is not state:
            source.write(state)


def fork(device: torch.device) -> Any:
    """The state of the device's default generator, for `resume`. A CPU's state is a generator to draw from."""
    return torch.default_generator.clone_state() if device.type == "cpu" else default_source(device).read()


def resume(source: Source, forked: Any) -> None:
    if isinstance(forked, torch.Generator):
        with _compat.no_dispatch_modes():
            torch.default_generator.set_state(forked.get_state())
    else:
        source.write(forked)
