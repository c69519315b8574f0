"""State in globals, closures and class attributes is replayed as forward read it, and changed once."""

import collections
import dataclasses
import functools
import gc
import itertools
import random
import threading
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import ckptwrap
from ckptwrap import checkpoint, checkpoint_wrapper, is_recomputing
from ckptwrap.snapshot.call import Snapshot
from tests.oracle import WIDTH, Custom, Storages, backward, batch, counted, frozen, history, seed, train

STATE = None
settings = types.ModuleType("settings")


def in_a_global(value):
    globals()["STATE"] = value
    return lambda _: STATE, lambda new: globals().update(STATE=new)


def read_the_global():
    return STATE


def behind_a_helper(value):
    return lambda _: read_the_global(), in_a_global(value)[1]


def in_a_python_module(value):
    settings.state = value
    return lambda _: settings.state, functools.partial(setattr, settings, "state")


def in_a_closure(value):
    def assign(new):
        nonlocal value
        value = new

    return lambda _: value, assign


def in_a_class(value):
    class Shared:
        state = value

    return lambda _: Shared.state, functools.partial(setattr, Shared, "state")


def in_an_object(value, make=types.SimpleNamespace):
    config = types.SimpleNamespace(inner=make())
    config.inner.state = value
    return lambda _: config.inner.state, functools.partial(setattr, config.inner, "state")


@dataclasses.dataclass(slots=True)
class Slotted:
    state: object = None


class Settings(dict):
    pass


def in_a_dict_subclass(value):
    table = Settings(state=value)
    return lambda _: table["state"], functools.partial(table.__setitem__, "state")


def in_a_function(value):
    def holder():
        pass

    holder.state = value
    return lambda _: holder.state, functools.partial(setattr, holder, "state")


def in_a_dict(value):
    table = {"inner": [value]}
    return lambda _: table["inner"][0], functools.partial(table["inner"].__setitem__, 0)


PLACES = [in_a_global, behind_a_helper, in_a_python_module, in_a_closure, in_a_class, in_an_object, in_a_dict]
PLACES += [functools.partial(in_an_object, make=make) for make in (threading.local, Slotted, Settings)]
PLACES += [in_a_function, in_a_dict_subclass]


def fitted(model):
    x = batch(model, 256, WIDTH)
    try:
        ckptwrap.fit(model, lambda: model(x).sum(), 1024, blocks=Custom, progress=False)
    except ckptwrap.BudgetError as error:
        ckptwrap.fit(model, lambda: model(x).sum(), error.floor_bytes, blocks=Custom, progress=False)


WAYS = {"wrapper": lambda model: ckptwrap.apply_checkpointing(model, Custom), "fit": fitted}


def agree_anew(build, wrap=WAYS["wrapper"]):
    """`build()` returns the body of two blocks and a `run`, on state of their own."""
    found = []
    for apply in (lambda _: None, wrap):
        seed(0)
        body, run = build()
        model = nn.Sequential(Custom(body), Custom(body))
        with torch.random.fork_rng(devices=[]):
            apply(model)
        with counted(Snapshot, "rewind") as replays:
            found.append(history(model, run))
    assert [what for what in found[0] if found[0][what] != found[1][what]] == []
    assert wrap is fitted or len(replays) >= 4


@pytest.mark.parametrize("place", PLACES)
def test_a_number_that_changes_before_backward(place):
    def build():
        read, assign = place(1.0)

        def run(model):
            assign(0.5)
            y = model(batch(model))
            assign(2.0)
            backward(y)
            return read(None)

        return lambda self, x: (self.first(x) * read(self)).sin(), run

    agree_anew(build)


def appended(values):
    values.append(len(values) + 1.0)
    return values[-1]


def added(array):
    array += 1
    return float(array[0])


def counted_in(table):
    table["calls"] += 1
    return table["calls"]


Pair = collections.namedtuple("Pair", "first second")


class Mean:
    value = 0.0

    def update(self, new):
        self.value += (new - self.value) / 4
        return self.value


MUTABLE = {
    "numpy generator": (lambda: np.random.default_rng(0), lambda own: own.uniform()),
    "torch generator": (lambda: torch.Generator().manual_seed(0), lambda own: torch.rand((), generator=own).item()),
    "python generator": (lambda: random.Random(0), lambda own: own.random()),
    "list": (list, appended),
    "long list": (lambda: [0.0] * 5000, appended),
    "long stack": (lambda: [1 + index / 5000 for index in range(5000)], lambda own: own.pop()),
    "generator in a named tuple": (lambda: Pair(random.Random(0), 1), lambda own: own.first.random()),
    "objects in a dict": (lambda: collections.defaultdict(Mean, loss=Mean()), lambda own: own["loss"].update(2)),
    "deque": (lambda: collections.deque(maxlen=3), appended),
    "dict": (collections.Counter, counted_in),
    "set": (set, lambda own: own.add(len(own)) or len(own)),
    "array": (lambda: np.zeros(2), added),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("place", [in_a_global, in_a_closure, in_a_class, in_a_dict])
@pytest.mark.parametrize("kind", MUTABLE)
def test_something_that_forward_advances(kind, place, way):
    make, advance = MUTABLE[kind]

    def build():
        read, _ = place(make())
        return lambda self, x: (self.first(x) * advance(read(self))).sin(), lambda m: (train(m), advance(read(None)))

    agree_anew(build, WAYS[way])


@pytest.mark.parametrize("place", [in_a_global, in_a_dict])
@pytest.mark.parametrize("size", [2, 2**15], ids=["small", "large"])
def test_a_tensor_that_forward_adds_to(size, place):
    def build():
        read, _ = place(torch.zeros(size))
        return lambda self, x: (self.first(x) * added(read(self))).sin(), lambda m: (train(m), read(None).clone())

    agree_anew(build)


@pytest.mark.parametrize("reset", ["cleared", "replaced"])
def test_auxiliary_losses_in_a_global(reset):
    def body(self, x):
        STATE.append((hidden := self.first(x).sin()).square().mean() * len(STATE))
        return self.second(hidden).sin()

    def run(model):
        y, losses = model(batch(model)), list(STATE)
        STATE.clear() if reset == "cleared" else in_a_global([])
        backward(y, *losses)
        return len(STATE)

    agree_anew(lambda: (in_a_global([]) and body, run))


def record(log, module, args, output):
    log.append(output.norm().item())


class Meter:
    def __init__(self, log):
        self.log = log

    def __call__(self, *call):
        record(self.log, *call)


HOOKS = {
    "closure": lambda log: lambda *call: record(log, *call),
    "partial": lambda log: functools.partial(record, log),
    "default": lambda log: lambda module, args, output, own=log: own.append(1),
    "method": lambda log: (lambda append: lambda *_: append(1))(log.append),
    "object": Meter,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("hook", HOOKS)
def test_a_hook_appends_once_for_each_step(hook, way):
    model, log = nn.Sequential(*(Custom(lambda self, x: self.first(x).sin().sin()) for _ in range(2))), []
    for block in model:
        block.first.register_forward_hook(HOOKS[hook](log))
    WAYS[way](model)
    for _ in range(3):
        train(model)
    assert len(log) == 6


USES = {
    "a float times it": lambda self, x: x * (0.1 * self.steps),
    "a tensor times it": lambda self, x: x * self.steps,
    "an index": lambda self, x: x * torch.arange(99.0)[self.steps],
    "in a list": lambda self, x: x * torch.tensor([self.steps]),
    "compared": lambda self, x: x * 2 if self.steps > 2 else x,
    "by name": lambda self, x: x * vars(self)["steps"],
}


@pytest.mark.parametrize("use", USES)
def test_a_count_that_forward_computes_with(use):
    compute = USES[use]

    def body(self, x):
        self.steps += 1
        return compute(self, self.first(x).sin())  # after the last save

    def run(model):
        for block in model:
            vars(block).setdefault("steps", 0)
        return train(model), model[0].steps

    agree_anew(lambda: (body, run))


def test_a_count_in_a_global_that_a_helper_returns():
    def next_step():
        global STATE
        STATE += 1
        return STATE

    def build():
        in_a_global(0)
        return lambda self, x: (self.first(x) / next_step()).sin(), lambda model: (train(model), STATE)

    agree_anew(build)


def test_counts_that_are_only_increased_or_returned_include_replays():
    calls = 0

    class Counted(nn.Linear):
        own = 0

        def forward(self, x, log):
            nonlocal calls
            calls += 1
            self.own += 1
            return super().forward(x), log + [self.own]  # noqa: RUF005

    model = checkpoint_wrapper(Counted(2, 2))
    backward(model(model(torch.ones(2), [])[0], [])[0])
    assert (calls, model.own) == (4, 4)


def test_a_module_that_blocks_share_through_a_global():
    def build():
        in_a_global(nn.BatchNorm1d(WIDTH, affine=False))
        return lambda self, x: STATE(self.first(x)).sin(), lambda model: (train(model), frozen(STATE.state_dict()))

    agree_anew(build)
    agree_anew(build, fitted)


def test_a_function_that_closes_over_its_loop_variable():
    def gradient(call):
        y = x = torch.ones(3, requires_grad=True)
        for gain in (0.5, 2.0):
            y = call(lambda value: (value * gain).sin(), y)  # noqa: B023
        return torch.autograd.grad(y.sum(), x)[0]

    assert torch.equal(gradient(checkpoint), gradient(lambda function, y: function(y)))


def test_an_early_stop_leaves_no_temporary_value_behind():
    stack = []

    def body(self, x):
        stack.append("inside")
        y = self.first(x).sin()
        stack.pop()
        return y

    train(checkpoint_wrapper(Custom(body)))
    assert stack == []


def test_what_only_a_replay_does_to_a_list_stays():
    log, jobs = [], ["one"]

    def body(self, x):
        if is_recomputing():
            log.append(jobs.pop() if jobs else None)
        return self.first(x).sin()

    train(ckptwrap.apply_checkpointing(nn.Sequential(Custom(body), Custom(body))))
    assert (log, jobs) == (["one", None], [])


def test_work_that_a_flag_guards_is_done_once():
    is_ready, done = False, set()

    def set_up():
        nonlocal is_ready
        is_ready = True
        assert is_recomputing() is False
        done.add("registered")

    train(checkpoint_wrapper(Custom(lambda self, x: (is_ready or set_up(), self.first(x).sin())[1])))
    assert done == {"registered"} and is_ready


def test_an_attribute_that_another_thread_sets_during_a_replay_stays():
    def schedule():
        thread = threading.Thread(target=writes.pop())
        thread.start()
        thread.join()

    def body(self, x):
        if is_recomputing():
            schedule()
        return (self.first(x) * self.gain).sin()

    model, writes = checkpoint_wrapper(Custom(body, gain=1.0, later=1.0)), []
    for step in range(4):
        model.gain = model.later
        writes.append(functools.partial(setattr, model, "later", step / 8))
        train(model)
        assert model.later == step / 8


def test_a_list_of_results_that_is_replaced_each_step_is_freed(no_gc):
    def body(self, x):
        STATE.append(watch((hidden := self.first(x)).exp()))  # no backward reaches this
        return hidden.sin()

    model, watch = ckptwrap.apply_checkpointing(nn.Sequential(Custom(body), Custom(body))), Storages()
    for _ in range(3):
        in_a_global([])
        train(model)
    in_a_global(None)
    assert watch.alive == 0 and len(watch.references) == 12


def test_a_hook_that_names_the_whole_model_does_not_keep_it_alive():
    def build():
        model = ckptwrap.apply_checkpointing(nn.Sequential(*(Custom(lambda s, x: s.first(x).sin()) for _ in range(2))))
        model.seen = []
        model[0].first.register_forward_hook(lambda *_: model.seen.append(1))
        train(model)
        return weakref.ref(model), len(model.seen)

    reference, count = build()
    gc.collect()
    assert reference() is None and count == 1


@pytest.mark.parametrize("calls", [1, 2])
def test_a_scripted_function_on_its_first_calls(calls):
    source = "def gelu(h):\n    return h * 0.5 * (1.0 + torch.tanh(0.79788456 * h * (1 + 0.044715 * h * h)))\n"

    def build():
        gelu = torch.jit.CompilationUnit(source).gelu
        return lambda self, x: functools.reduce(lambda y, _: gelu(self.first(y)), range(calls), x), train

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        agree_anew(build)


def test_a_flag_in_a_closure_that_is_made_anew_for_each_call_does_not_stop_replays():
    def step():
        has_run = False

        def function(x):
            nonlocal has_run
            has_run = True
            return x.sin().sin()

        backward(checkpoint(function, torch.ones(2, requires_grad=True)))

    with counted(Snapshot, "rewind") as replays:
        for _ in range(3):
            step()
    assert len(replays) == 2


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("start", [float, lambda: torch.zeros(())], ids=["number", "tensor"])
def test_a_loss_that_blocks_add_to_in_place(start, way):
    def build():
        def body(self, x):
            table["loss"] += (hidden := self.first(x).sin()).square().mean()
            return self.second(hidden * table["loss"].item()).sin()

        def run(model):
            y, loss = model(batch(model)), table["loss"]
            table["loss"] = start()
            backward(y, loss)

        table = {"loss": start()}
        return body, run

    agree_anew(build, WAYS[way])


def test_a_count_that_one_block_increases_and_another_uses():
    def counting(self, x):
        global STATE
        STATE += 1
        return self.first(x).sin()

    def outcome(wrap):
        seed(0), in_a_global(0)
        return history(
            wrap(nn.Sequential(Custom(counting), Custom(lambda self, x: (self.first(x) * STATE).sin()))), train
        )

    assert outcome(WAYS["wrapper"]) == outcome(lambda model: model)


def test_a_count_that_the_loss_is_scaled_by():
    def body(self, x):
        self.steps += 1
        return self.first(x).sin()

    def run(model):
        for block in model:
            vars(block).setdefault("steps", 0)
        backward(model(batch(model)) * (model[0].steps / 10))

    agree_anew(lambda: (body, run))


def test_a_global_hook_appends_once():
    model, log = checkpoint_wrapper(Custom(lambda self, x: self.first(x).sin().sin())), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: log.append(type(module).__name__)):
        train(model)
    assert log == ["Linear", "Custom"]


def test_an_object_that_is_made_after_the_first_call():
    def body(self, x):
        return (self.first(x) * (1 if STATE is None else STATE.update(1))).sin()

    def run(model):
        result = train(model)
        in_a_global(STATE or Mean())
        return result

    agree_anew(lambda: (in_a_global(None) and body, run))


def test_an_operator_that_forward_registers_once():
    names = (f"ckptwrap_tests::registered_{id(object())}_{index}" for index in itertools.count())

    def build():
        name, done = next(names), set()

        def body(self, x):
            if name not in done:
                torch.library.define(name, "(Tensor x) -> Tensor")
                done.add(name)
            return self.first(x).sin()

        return body, train

    agree_anew(build)


def test_a_module_in_a_global_of_which_forward_reads_only_a_setting_may_change():
    def run(model):
        y = model(batch(model))
        STATE.weight.mul_(0.9)
        backward(y)

    def build():
        in_a_global(nn.Linear(2, 2).requires_grad_(False))
        STATE.decay = 0.9
        return lambda self, x: (self.first(x) * STATE.decay).sin(), run

    agree_anew(build)


def test_trial_steps_put_back_what_they_take_from_an_iterator_in_a_global():
    def build():
        in_a_global(itertools.count(1))
        return lambda self, x: (self.first(x) / next(STATE)).sin(), train

    agree_anew(build, fitted)
