import copy
import dataclasses

import pytest
import torch
import torch.distributed as dist
from torch import nn

from benchmarks import pipeline as benchmark
from benchmarks import yardstick
from ckptwrap import BudgetError, GradientCheckpointConfig, PipelineGradientCheckpointConfig
from ckptwrap.modules import routing
from tests.distributed.harness import Pair, on_gpus, rank

Pipeline = PipelineGradientCheckpointConfig


def stack(depth):
    return nn.Sequential(*(benchmark.block() for _ in range(depth)))


def wrapped(model):
    return [index for index, block in enumerate(model) if routing.behaviour_of(block)]


def stages_and_steps(count, device="cpu"):
    stages = [stack(6).to(device) for _ in range(count)]
    x = torch.randn(256, benchmark.WIDTH, device=device, requires_grad=True)
    return stages, [*(lambda stage=stage: stage(x) for stage in stages[:-1]), lambda: stages[-1](x).sum()]


@pytest.fixture(scope="module")
def pair():
    if on_gpus():
        pytest.skip("the yardstick measures CPU memory")
    ranks = Pair()
    yield ranks
    ranks.close()


@pytest.mark.parametrize(("ratio", "count"), [(0.0, 0), (0.19, 1), (0.5, 5), (1, 10)])
def test_ratio_rounds_down(ratio, count):
    assert GradientCheckpointConfig(ratio).get_num_ckpt_layers(10) == count
    assert Pipeline(ratio).get_num_ckpt_layers(1, 2, 10) == count


def test_list_takes_precedence_and_is_indexed_by_stage_then_chunk():
    config = Pipeline(1.0, [0, 1, 2, 3, 4, 5])
    found = [config.get_num_ckpt_layers(stage, 3, 9, chunk, 2) for chunk in range(2) for stage in range(3)]
    assert found == [0, 1, 2, 3, 4, 5]
    assert Pipeline(**dataclasses.asdict(config)) == config


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: GradientCheckpointConfig(1.5), ValueError, "from 0 to 1"),
        (lambda: GradientCheckpointConfig(float("nan")), ValueError, "from 0 to 1"),
        (lambda: GradientCheckpointConfig("0.5"), TypeError, "a number"),
        (lambda: GradientCheckpointConfig().get_num_ckpt_layers(-1), ValueError, "num_layers"),
        (lambda: Pipeline(-0.1, [1]), ValueError, "from 0 to 1"),
        (lambda: Pipeline(None, [1, -1]), ValueError, r"\[1\] must be at least 0"),
        (lambda: Pipeline(None, [1.5]), TypeError, "an int"),
        (lambda: Pipeline(None, 3), TypeError, "a list"),
        (lambda: Pipeline(None, [1, 1]).get_num_ckpt_layers(0, 2, 4, 0, 2), ValueError, "2 entries"),
        (lambda: Pipeline(None, [1, 1]).get_num_ckpt_layers(2, 2, 4), ValueError, "stage must be"),
        (lambda: Pipeline(0.5).get_num_ckpt_layers(-1, 2, 4), ValueError, "stage must be"),
        (lambda: Pipeline(None, [1, 1]).get_num_ckpt_layers(0, 2, 4, 1), ValueError, "model_chunk_id"),
        (lambda: Pipeline(None, [5]).get_num_ckpt_layers(0, 1, 4), ValueError, "5 of 4"),
        (lambda: Pipeline(None).get_num_ckpt_layers(0, 1, 4), RuntimeError, "give a ratio"),
        (lambda: Pipeline.from_budget([stack(2)], [], "1GiB", num_microbatches=2), ValueError, "0 steps"),
        (lambda: Pipeline.from_budget(stack(2), print, "1GiB", num_microbatches=2), TypeError, "lists"),
        (lambda: Pipeline.from_budget([stack(2)], [list], "1MiB", num_microbatches=2), TypeError, "must return"),
        (lambda: Pipeline.from_budget([stack(2)], [list], 0.5, num_microbatches=2), ValueError, "share"),
        (lambda: Pipeline.from_budget([stack(2)], [list], "1GiB", num_microbatches=0), ValueError, "num_micro"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_eighty_layers_over_eight_stages():
    counts = [4, 4, 2, 2, 0, 0, 0, 0]
    for stage, depth in enumerate([9, 9, 9, 10, 11, 10, 11, 11]):
        assert wrapped(Pipeline(None, counts).apply(stack(depth), stage, 8)) == list(range(counts[stage]))


def test_apply_replaces_an_earlier_count_unless_it_raises():
    model = GradientCheckpointConfig(1.0).apply(stack(4))
    with pytest.raises(ValueError, match="5 of 4"):
        Pipeline(None, [5]).apply(model, 0, 1)
    assert wrapped(model) == [0, 1, 2, 3]
    assert wrapped(GradientCheckpointConfig(0.25).apply(model)) == [0]


def test_apply_lowers_the_peak_and_keeps_gradients():
    plain, x = stack(8), torch.randn(256, benchmark.WIDTH)
    model = GradientCheckpointConfig(0.5).apply(copy.deepcopy(plain))
    before, after = (yardstick.peak_bytes(m, lambda m=m: m(x).sum()) for m in (plain, model))
    assert after < 0.7 * before
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, plain)), rtol=0, atol=0)


def test_early_stages_checkpoint_more_and_planning_leaves_no_trace(device):
    stages, steps = stages_and_steps(4, device)
    counts = Pipeline.from_budget(stages, steps, "6MiB", num_microbatches=8).num_ckpt_layers_per_stage
    assert counts == sorted(counts, reverse=True)
    assert counts[0] > counts[2] > counts[3] == 0
    assert not any(map(wrapped, stages))
    assert all(weight.grad is None for stage in stages for weight in stage.parameters())
    # No stage can hold more micro-batches than there are.
    assert Pipeline.from_budget(stages, steps, "6MiB", num_microbatches=2).num_ckpt_layers_per_stage[0] == counts[2]


def test_the_floor_in_the_error_can_be_met():
    stages, steps = stages_and_steps(2)
    with pytest.raises(BudgetError, match="stage 0 does not fit") as caught:
        Pipeline.from_budget(stages, steps, "100KiB", num_microbatches=2)
    config = Pipeline.from_budget(stages, steps, caught.value.floor_bytes, num_microbatches=2)
    assert config.num_ckpt_layers_per_stage[0] == 6


def test_real_1f1b_fits_with_fewer_layers_than_any_single_ratio(pair):
    first, second = pair.run(benchmark.compare, 5, (0.8, 0.6, 0.5))
    assert first == second
    for result in first:
        assert max(result["peaks"]) <= result["budget"]
        assert sum(result["counts"]) < sum(result["single"])


def one_stage_is_too_large():
    part, x = stack(2), torch.randn(4096 if rank() else 4, benchmark.WIDTH)
    with pytest.raises(BudgetError, match="stage 1 does not fit"):
        Pipeline.from_budget([part], [lambda: part(x).sum()], "1MiB", num_microbatches=2, group=dist.group.WORLD)


def test_every_rank_raises_if_one_stage_cannot_fit(pair):
    pair.run(one_stage_is_too_large)
