"""Run as a script: uses each entry point, and prints as JSON what that changes of torch and of the process.

The picture knows nothing of ckptwrap's patches. It has every attribute of torch's modules and classes, the contents
of the containers among those, the dispatcher's kernels, the loggers, the settings and the threads.
"""

import contextlib
import copy
import gc
import json
import logging
import os
import pickle
import sys
import threading
import types
import warnings

import torch
import torch._dynamo
import torch.utils.flop_counter
from torch import nn

KEYS = [name for name in torch._C.DispatchKey.__members__ if name.startswith(("Autograd", "Python", "CPU", "CUDA"))]
KEYS = [
    *(key for key in KEYS if key not in ("AutogradFunctionality", "PythonDispatcher")),
    "CustomRNGKeyId",
    "DeferredInit",
]
# Python's and torch's own counters and caches.
FILLED_ON_USE = {
    "__slotnames__",
    "__warningregistry__",
    "__annotations__",
    "next_id",
    "_builtin_table",
    "_FakeScriptObject_cls",
    "_default_device_type",
}


def picture():
    state = {}
    for name, module in [*sys.modules.items()]:
        if name.partition(".")[0] == "torch" and type(module) is types.ModuleType:
            classes = [value for value in vars(module).values() if issubclass(type(value), type)]
            owners = [(f"{name}.{cls.__name__}", cls) for cls in classes if cls.__module__ == name]
            for prefix, owner in [(name, module), *owners]:
                state[prefix] = {key: described(value) for key, value in [*vars(owner).items()] if is_state(key, value)}
    for key in KEYS:
        with contextlib.suppress(RuntimeError):  # a name that this torch cannot parse
            state[f"kernels for {key}"] = dict.fromkeys(torch._C._dispatch_get_registrations_for_dispatch_key(key))
            state[f"kernels for {key}"]["fallback"] = torch._C._dispatch_has_backend_fallback(
                torch._C._parse_dispatch_key(key)
            )
    for name, logger in [*logging.root.manager.loggerDict.items()]:
        if isinstance(logger, logging.Logger):
            state[f"logger {name}"] = {"filters": len(logger.filters), "disabled": logger.disabled}
    state["compiler"] = torch._dynamo.config.get_config_copy()
    state["environment"] = dict(os.environ)
    state["process"] = {
        "threads": sorted(thread.name for thread in threading.enumerate() if is_running(thread)),
        "modes": (torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()),
        "dispatch keys": (
            str(torch._C._dispatch_tls_local_include_set()),
            str(torch._C._dispatch_tls_local_exclude_set()),
        ),
        "saved-tensor hooks": torch._C._autograd._top_saved_tensors_default_hooks(True),
        "profiler": torch.autograd._profiler_enabled(),
        "collector": gc.get_threshold(),
        "warnings": (warnings.showwarning, len(warnings.filters)),
        "torch's threads": torch.get_num_threads(),
        "deterministic": (
            torch.are_deterministic_algorithms_enabled(),
            torch.utils.deterministic.fill_uninitialized_memory,
        ),
        "attention": torch._C._get_sdp_priority_order(),
        "defaults": (torch.get_default_dtype(), torch.get_default_device(), torch.is_grad_enabled()),
    }
    return state


def is_state(key, value):
    return not issubclass(type(value), types.ModuleType) and key not in FILLED_ON_USE  # submodules appear on import


def described(value):
    if type(value) in (int, float, str, bool):
        return repr(value)
    return (id(value), len(value)) if issubclass(type(value), dict | list | set) else id(value)


def is_running(thread):
    if thread.name.startswith("ckptwrap") and not is_in_use:
        thread.join(10)  # one that has been told to end needs a moment
    return thread.is_alive()


def differences(before, after):
    return sorted(
        f"{owner}: {key}"
        for owner, old in before.items()
        for key in old.keys() | after[owner].keys()
        if old.get(key, ...) != after[owner].get(key, ...)
    )


def network():
    blocks = (nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16)) for _ in range(4))
    return nn.Sequential(nn.Embedding(1024, 16), nn.Sequential(*blocks), nn.Linear(16, 1024))


def loss_of(model):
    return model(torch.arange(512)).logsumexp(-1).mean()


def train(model, loss_of=loss_of):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(2):
        (loss := loss_of(model)).backward()
        optimizer.step()
    return loss


def look():
    """Note what is changed at this moment."""
    global is_in_use
    is_in_use = True
    during.update(differences(before, picture()))
    is_in_use = False


def wrapped_by(wrap):
    def use():
        wrap(model := network())
        loss = train(model)
        pending = loss_of(model)
        look()
        pending.backward()
        return ckptwrap.remove_checkpointing(model), loss, pending  # a program still has these afterwards

    return use


def once(function):
    """A step function that takes one look, from inside a trial."""

    def step(*args):
        if not during:
            look()
        return function(*args)

    return step


def trials_of(function):
    def use():
        model = network()
        return model, function(model, once(lambda: loss_of(model)))

    return use


def function_checkpoint():
    def checkpointed(model):
        loss = ckptwrap.checkpoint(loss_of, model)
        look()
        return loss

    return train(network(), checkpointed)


def verify():
    model = ckptwrap.apply_checkpointing(network())
    assert ckptwrap.verify(model, once(lambda: loss_of(model)))
    return ckptwrap.remove_checkpointing(model)


def estimate(gpu, loss_of=loss_of):
    def build():
        model = network()
        return model, lambda: look_at_dry_run() or loss_of(model)

    def look_at_dry_run():
        if not during:
            look()

    return ckptwrap.estimate(build, "3MiB", gpu=gpu)


def elastic():
    class Net(ckptwrap.ElasticModuleMixin, nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = network()[1]

        def forward(self, x):
            return self.blocks(x)

    model, controller = Net(), ckptwrap.LinearMemoryController("640KiB")
    model.register_memory_controller(controller)
    for _ in range(2):
        with controller.record():
            loss = model(torch.randn(512, 16)).sum()
            look()
            loss.backward()
    return model, controller, loss


def collected():
    model = ckptwrap.autofit(network(), "2MiB", exact=False)
    train(model)
    loss_of(model)
    look()
    del model
    gc.collect()


def copies():
    original = ckptwrap.apply_checkpointing(network())
    train(original)
    others = [copy.deepcopy(original), pickle.loads(pickle.dumps(original))]
    ckptwrap.remove_checkpointing(original)
    train(others[0])
    ckptwrap.remove_checkpointing(others[0])
    look()  # the one that was never called is still wrapped
    return original, others[0], ckptwrap.remove_checkpointing(others[1])


def fail(*_):
    look()
    raise ZeroDivisionError


def errors():
    model = ckptwrap.autofit(network(), "2MiB", exact=False)
    with contextlib.suppress(ZeroDivisionError):
        (loss := loss_of(model)).register_hook(fail)
        loss.backward()
    del loss
    ckptwrap.remove_checkpointing(model)
    for attempt in (lambda: ckptwrap.fit(model, lambda: fail(loss_of(model)), 0.9), lambda: estimate("H100", fail)):
        with contextlib.suppress(ZeroDivisionError):
            attempt()
    gc.collect()  # a traceback holds the graph in a cycle
    return model


ENTRY_POINTS = {
    "checkpoint_wrapper": wrapped_by(lambda model: [ckptwrap.checkpoint_wrapper(block) for block in model[1]]),
    "keep": wrapped_by(lambda model: ckptwrap.apply_checkpointing(model, keep="matmul")),
    "disk": wrapped_by(lambda model: ckptwrap.checkpoint_wrapper(model[1][0][2], offload="disk")),
    "checkpoint": function_checkpoint,
    "fit": wrapped_by(lambda model: ckptwrap.fit(model, lambda: loss_of(model), 0.95, progress=False)),
    "inexact fit": wrapped_by(
        lambda model: ckptwrap.fit(model, lambda: loss_of(model), 0.4, exact=False, progress=False)
    ),
    "autofit": wrapped_by(lambda model: ckptwrap.autofit(model, "32MiB")),
    "inexact autofit": wrapped_by(lambda model: ckptwrap.autofit(model, "3MiB", exact=False)),
    "verify": verify,
    "profile": trials_of(lambda model, step: ckptwrap.profile(model, step)),
    "estimate": lambda: estimate(None),
    "estimate for a GPU": lambda: estimate("H100"),
    "elastic": elastic,
    "collected": collected,
    "copies": copies,
    "errors": errors,
}

if __name__ == "__main__":
    is_in_use, found = False, {}
    sys.modules.update(peft=None, bitsandbytes=None)  # or `estimate` imports them, and they register operators
    train(network())  # torch sets some things up on first use
    before = picture()
    import ckptwrap

    found["import"] = [], differences(before, picture())
    gc.collect()
    gc.freeze()  # a dry run goes over all objects
    gc.disable()  # nothing may wait for the collector
    for name, use in ENTRY_POINTS.items():
        before, during = picture(), set()
        kept = use()
        found[name] = sorted(during), differences(before, picture())
        del kept
        gc.collect()
    print(json.dumps(found))
    gc.unfreeze()
