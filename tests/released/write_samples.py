"""Writes a folder of `samples/`, with the package of a release first on the path.

0.1.0 is commit 3508523, and 0.2.0 is commit 9db7d7e. The files stand for the ones that users have. Add a folder for a
later release, and never write one again.
"""

import json
import pickle
from pathlib import Path

import pytest
import torch
from torch import fx, nn

import ckptwrap
from benchmarks import yardstick
from tests.released.models import WIDTH, Dense, Elastic, Stack, batch, build

SAMPLES = Path(__file__).with_name("samples") / ckptwrap.__version__
SELECTIVE = ("fused", "dropout", "eager", "autocast", "encoder", "convolution")
PLANS = [(name, share, {}) for name in SELECTIVE for share in (None, 0.55)]
PLANS += [("deep", None, {}), ("deep", 0.5, {"offload": "disk"}), ("in_place", None, {})]
PLANS += [("wide_head", 0.5, {"exact": False}), ("wide_head", None, {"exact": False})]
PLANS += [("wide_mlp", None, {"exact": False}), ("widest_head", 0.9, {"exact": False})]
KEEPS = [[], ["attention"], ["random"], ["attention", "matmul", "convolution"]]
NAMES = [["matmul"], ["mlp"], ["qkv", "mlp.0:addmm#0"], ["norm:native_layer_norm#0.1", ":add*"], ["*:addmm"]]


def figures(model, step):
    peaks = [yardstick.peak_bytes(model, step) for _ in range(2)]
    return {"peak_bytes": peaks[-1], "flops": yardstick.flops(step)}


def write_plans():
    rows = []
    for name, share, options in PLANS:
        model, step = build(name)
        try:
            plan = ckptwrap.fit(model, step, share or 1, progress=False, **options)
        except ckptwrap.BudgetError as error:
            plan = ckptwrap.fit(model, step, error.floor_bytes, progress=False, **options)
        plan.save(SAMPLES / (file := f"{name}-{share or 'floor'}.json"))
        rows.append({"model": name, "file": file, **figures(model, step)})
    return rows


def measure_keeps():
    rows = []
    for name in SELECTIVE:
        for keep in KEEPS + (NAMES if name in ("dropout", "autocast") else []):
            model, step = build(name)
            ckptwrap.apply_checkpointing(model, keep=keep)
            rows.append({"model": name, "keep": keep, **figures(model, step)})
    return rows


def pickled_models():
    def small():
        return Stack(Dense)

    options = {"maintain_forward_counter": True, "keep": ["matmul", ":sin#0"], "offload": "disk"}
    yield "wrapper", ckptwrap.apply_checkpointing(small())
    yield "options", ckptwrap.apply_checkpointing(small(), **options)
    model = small()
    model.blocks[0].forward = model.blocks[1].forward
    yield "own_forward", ckptwrap.apply_checkpointing(model)
    model = Stack(Dense, classes=64)
    model.blocks[-1].gradient_checkpointing = True
    ckptwrap.fit(model, lambda: model(batch()), 0.8, exact=False, progress=False)
    yield "fit", model
    model = small()
    for block in model.blocks:
        block.gradient_checkpointing = True  # as on transformers' layers, which need a wrapper even when unwrapped
    ckptwrap.fit(model, lambda: model(batch()), 1.0, progress=False)
    ckptwrap.checkpoint_wrapper(model.blocks[0])
    yield "partly_unwrapped", model
    model, step = build("wide_mlp")
    with pytest.raises(ckptwrap.BudgetError) as refusal:
        ckptwrap.fit(model, step, 1, exact=False, progress=False)
    ckptwrap.fit(model, step, refusal.value.floor_bytes, exact=False, progress=False)
    yield "tiled", model
    model = ckptwrap.autofit(Stack(Dense, classes=64), 0.8, exact=False)
    for _ in range(3):
        model(batch()).backward()
    yield "autofit_after_steps", model
    yield "autofit", ckptwrap.autofit(Stack(Dense, classes=64), "1 MiB", exact=False)
    for strategy in ckptwrap.CheckpointStrategy:
        yield strategy.value, ckptwrap.GradientCheckpointer(strategy).apply_checkpointing(small())
    graph = fx.symbolic_trace(nn.Sequential(*(Dense() for _ in range(4)), nn.Linear(WIDTH, 1)))
    ckptwrap.MetaInfoProp(graph).run(batch())
    yield "graph", ckptwrap.chen_sqrtn(graph)
    yield "wrapped_graph", ckptwrap.checkpoint_wrapper(fx.symbolic_trace(Dense()))
    model, controller = Elastic(Dense), ckptwrap.LinearMemoryController("600 KiB")
    model.register_memory_controller(controller)
    for _ in range(2):
        with controller.record():
            model(batch()).backward()
    (SAMPLES / "controller.json").write_text(json.dumps(controller.state_dict()) + "\n")
    yield "elastic", model


def public_objects():
    model = Stack(Dense)

    def step():
        return model(batch())

    objects = [ckptwrap.profile(model, step), ckptwrap.verify(model, step), ckptwrap.fit(model, step, 0.8)]
    objects += [ckptwrap.GradientCheckpointer("uniform"), ckptwrap.PipelineGradientCheckpointConfig(0.5)]
    steered = ckptwrap.autofit(Stack(Dense), 0.8)
    steered(batch()).backward()
    objects += [ckptwrap.status(steered), ckptwrap.estimate(lambda: build("fused"), 0.6, gpu="H100", progress=False)]
    objects += [ckptwrap.estimate(lambda: build("widest_head"), gpu="1GiB", progress=False)]
    return {"names": {name: getattr(ckptwrap, name) for name in ckptwrap.__all__}, "objects": objects}


if __name__ == "__main__":
    SAMPLES.mkdir()
    torch.manual_seed(0)
    for name, model in pickled_models():
        model.zero_grad()
        (SAMPLES / f"{name}.pickle").write_bytes(pickle.dumps(model))
    (SAMPLES / "public.pkl").write_bytes(pickle.dumps(public_objects()))
    settings = [ckptwrap.CheckpointStrategy.UNIFORM, ckptwrap.PipelineGradientCheckpointConfig(0.5)]
    torch.save(settings, SAMPLES / "settings.pt")
    lines = ",\n".join(map(json.dumps, write_plans() + measure_keeps()))
    (SAMPLES / "figures.json").write_text(f"[\n{lines}\n]\n")
