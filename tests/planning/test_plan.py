import contextlib
import copy
import dataclasses
import json
import pickle
from pathlib import Path

import pytest
from torch import nn

import ckptwrap
from ckptwrap import Plan, PlanError
from ckptwrap.planning import printing, wording
from ckptwrap.planning.plan import BlockPlan
from tests.planning.models import Block, Net, assert_exact, fit, peak, step_for, wrapped_names

STORED = Path(__file__).with_name("plan_v1.json")


@pytest.fixture(scope="module")
def plan():
    model = Net()
    return fit(model, step_for(model), 0.4, minimize="flops")


def test_a_saved_plan_holds_its_budget_on_a_fresh_model(plan, tmp_path):
    plan.save(tmp_path / "plan.json")
    loaded = Plan.load(tmp_path / "plan.json")
    model = loaded.apply(Net())
    assert loaded == plan and str(loaded) == str(plan)
    assert peak(model, step_for(model)) <= plan.budget_bytes
    assert_exact(model)


def test_notes_carry_no_data(plan, tmp_path):
    noted = dataclasses.replace(plan, notes=("Its chunks take 1 bytes.", "This plan has 2 blocks."))
    noted.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json") == noted and noted.to_dict()["notes"] == [*noted.notes]


def test_a_version_1_file_opens_whole():
    loaded = Plan.load(STORED)
    model, plain = loaded.apply(Net()), Net()
    stored, opened = json.loads(STORED.read_text()), loaded.to_dict()
    assert [key for key in stored if stored[key] != opened[key]] == ["version", "model", "blocks"]  # these gain fields
    for old, new in zip([stored["model"], *stored["blocks"]], [opened["model"], *opened["blocks"]], strict=True):
        assert old.items() <= new.items()
    assert peak(model, step_for(model)) < 0.6 * peak(plain, step_for(plain))
    assert_exact(model)


def test_a_fitted_model_survives_pickle(plan):
    model = pickle.loads(pickle.dumps(plan.apply(Net())))
    assert peak(model, step_for(model)) <= plan.budget_bytes


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_again(encoding, tmp_path):
    (tmp_path / "plan.json").write_bytes(STORED.read_text().replace("\n", "\r\n").encode(encoding))
    assert Plan.load(tmp_path / "plan.json") == Plan.load(STORED)


def edited(**changes):
    return lambda text: json.dumps(json.loads(text) | changes)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:200], "damaged.*not valid JSON"),
        (lambda text: "", "damaged"),
        (lambda text: "[" * 100_000, "damaged"),
        (lambda text: "[]", "not a ckptwrap plan"),
        (lambda text: text + " " * 2**24, "too large"),
        (lambda text: text.replace('"wrapped": true', '"wrapped": "yes"'), r"blocks\[0\].wrapped"),
        (lambda text: text.replace('"keep"', '"kept"'), "lacks 'keep'"),
        (edited(version=4), "too new"),
        (edited(version="1"), "damaged"),
        (edited(version=3), "lacks 'block_count'"),
        (edited(chunk_bytes=1), "unknown field 'chunk_bytes'"),
        (edited(notes=[1]), r"notes\[0\]"),
        (edited(model=None), "plan.model"),
        (edited(blocks=7), "plan.blocks"),
        (edited(blocks=[7]), r"blocks\[0\]"),
        (edited(peak_bytes=-1), "peak_bytes"),
        (edited(slowdown=float("nan")), "slowdown"),
    ],
)
def test_a_bad_file_is_refused_by_cause(damage, cause, tmp_path):
    (tmp_path / "plan.json").write_text(damage(STORED.read_text()))
    with pytest.raises(PlanError, match=cause):
        Plan.load(tmp_path / "plan.json")


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"depth": 5}, "no module 'blocks.5'"), ({"depth": 7}, "modules differ"), ({"width": 16}, "shapes")],
)
def test_a_plan_for_another_model_changes_nothing(plan, options, cause):
    model = ckptwrap.apply_checkpointing(Net(**options), "blocks.1")
    with pytest.raises(PlanError, match=f"another model.*{cause}"):
        plan.apply(model)
    assert wrapped_names(model) == ["blocks.1"]


def test_tables_show_the_total_and_escape_names():
    net = Net(depth=0)
    net.blocks = nn.Sequential()
    for name in ("<script>", "b", "c"):
        net.blocks.add_module(name, Block())
    plan, profile = fit(copied := copy.deepcopy(net), step_for(copied), 0.7), ckptwrap.profile(net, step_for(net))
    assert plan.total_bytes == plan.peak_bytes + 2 * sum(weight.nbytes for weight in net.parameters())
    for report in (plan, profile):
        assert "blocks.<script>" in str(report)
        assert "&lt;script&gt;" in report._repr_html_() and "<script>" not in report._repr_html_()


def test_a_failed_save_leaves_the_old_file_and_no_other(plan, tmp_path):
    resource = pytest.importorskip("resource")
    (path := tmp_path / "plan.json").write_text("earlier")
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError), contextlib.ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_FSIZE, (soft, hard))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, hard))
        plan.save(path)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"plan.json": "earlier"}


@pytest.mark.parametrize("lost", [0, 3, 5])
def test_a_file_that_has_lost_a_block_is_refused(plan, lost, tmp_path):
    document = plan.to_dict()
    document["blocks"] = [block for index, block in enumerate(document["blocks"]) if index != lost]
    (tmp_path / "plan.json").write_text(json.dumps(document))
    with pytest.raises(PlanError, match="block"):
        Plan.load(tmp_path / "plan.json").apply(Net())


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (
            "attn:_scaled_dot_product_flash_attention#0.1 mlp.up_proj.base_layer:mm#0 norm:rsqrt#0 :add#1",
            "attention, up_proj and residual sums",
        ),
        ("mlp.up_proj.lora_A.default:mm#0", "adapter results"),
        ("attn.v_proj.lora_A.default:mm#0 attn.v_proj:add#0 attn:add#1", "v_proj and other results"),
        ("self_attn.v_proj:mm#0 encoder_attn.v_proj:mm#0", "encoder_attn.v_proj and self_attn.v_proj"),
        ("norm1:mul#0 norm2:mul#0 mlp.0:addmm#0 drop:bernoulli_#0", "mlp.0, norms and dropout masks"),
        ("matmul mlp", "matmul and mlp"),
    ],
)
def test_what_is_kept_is_said_in_the_models_terms(names, words):
    assert wording.kept_results(names.split()) == words


def test_equal_blocks_share_a_line_and_trivial_sizes_are_left_out(plan):
    ways = [{"wrapped": True, "held_bytes": 16}, {"wrapped": True, "keep": ("mlp.up_proj:mm#0",), "held_bytes": 2**20}]
    ways += [{"wrapped": True, "chain": 2, "tiles": 4, "tiled": ("mlp", "norm1", "norm2")}]
    ways += [{"wrapped": False, "held_bytes": 2**23}]
    order = [0, 0, 2, 1, 1, 1, 0, 3]
    blocks = tuple(BlockPlan(f"base_model.model.layers.{i}", **ways[way]) for i, way in enumerate(order))
    assert str(dataclasses.replace(plan, blocks=blocks)).split("\n\n")[1].splitlines() == [
        "model.layers     size  what each block keeps",
        "0-1, 6                 only the input",
        "2                      nothing (chained to the block before); mlp and norms in 4 tiles",
        "3-5           1.0 MiB  up_proj",
        "7             8.0 MiB  everything (unwrapped)",
    ]


def test_a_printed_plan_is_at_most_100_columns_wide_and_loses_no_word(plan):
    keep = tuple(f"mlp.layer_{i}:mm#0" for i in range(30))
    blocks = tuple(BlockPlan(f"down_blocks.{i}.resnets.0", True, keep[: 29 + i % 2]) for i in range(12))
    text = str(
        dataclasses.replace(plan, blocks=(*blocks, BlockPlan("mid_block", False)), notes=("A long note. " * 20,))
    )
    assert max(map(len, text.splitlines())) <= 100
    assert all(block.name in text for block in blocks) and text.count("layer_") == 59 and text.count("note.") == 20


def test_a_long_description_is_wrapped_under_its_column():
    lines = printing.as_text([[("block", "runs"), ("0", "`mlp.up_proj`, " * 13)]]).splitlines()
    assert len(lines) == 4 and {line.index("`") for line in lines[1:]} == {len("block  ")}
