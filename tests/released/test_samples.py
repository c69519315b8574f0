"""What the first release wrote still opens, gives the same bits, and costs no more than it did."""

import copy
import json
import pickle
from pathlib import Path

import pytest
import torch

import ckptwrap
from benchmarks import yardstick
from tests.oracle import history
from tests.released.models import batch, build

SAMPLES = Path(__file__).with_name("samples")
FIGURES = json.loads((SAMPLES / "figures.json").read_text())


def trained(model, step):
    return history(model, lambda _: step().backward())


@pytest.mark.parametrize("row", FIGURES, ids=lambda row: row.get("file") or f"{row['model']}-{'+'.join(row['keep'])}")
def test_plans_and_keep_names(row):
    model, step = build(row["model"])
    if "file" in row:
        plan = ckptwrap.Plan.load(SAMPLES / row["file"])
        assert json.loads((SAMPLES / row["file"]).read_text()).items() <= plan.to_dict().items()
        plan.apply(model)
    else:
        ckptwrap.apply_checkpointing(model, keep=row["keep"])
    if row["model"] == "wide_head":
        assert ckptwrap.verify(model, step)
    else:
        assert trained(model, step) == trained(*build(row["model"]))
    assert yardstick.peak_bytes(model, step) <= 1.05 * row["peak_bytes"]
    assert yardstick.flops(step) <= 1.03 * row["flops"]


@pytest.mark.parametrize("path", sorted(SAMPLES.glob("*.pickle")), ids=lambda path: path.stem)
def test_pickled_models(path):
    model = pickle.loads(path.read_bytes())
    plain = ckptwrap.remove_checkpointing(copy.deepcopy(model))
    if path.stem in ("fit", "autofit"):  # their loss is chunked
        assert ckptwrap.verify(model, lambda: model(batch()))
    elif path.stem != "elastic":
        assert trained(model, lambda: model(batch()).sum()) == trained(plain, lambda: plain(batch()).sum())
    seen = []
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: seen.append(ckptwrap.is_checkpointing())):
        model(batch()).sum().backward()
    assert any(seen)


def test_the_controllers_state():
    stored = json.loads((SAMPLES / "controller.json").read_text())
    controller = ckptwrap.LinearMemoryController("900 KiB")
    controller.load_state_dict(stored)
    pickled = pickle.loads((SAMPLES / "elastic.pickle").read_bytes())._memory_controller
    assert controller.state_dict() == pickled.state_dict() == stored
    assert [each.get_mem_ratio(batch().numel()) for each in (controller, pickled)] == pytest.approx([0.75, 0])
