import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import ckptwrap
from tests.distributed import jobs
from tests.distributed.harness import device, rank
from tests.oracle import Log
from tests.planning.models import Net, fit, peak, step_for


def parallel(kind):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    model = jobs.new(Net, depth=4)
    if kind == "tensor":
        styles = {"blocks.*.mlp.0": ColwiseParallel(), "blocks.*.mlp.3": RowwiseParallel()}
        return parallelize_module(model, jobs.mesh(), styles)
    if kind == "replicated shards":
        mesh = init_device_mesh(device().type, (2, 1), mesh_dim_names=("replicas", "shards"))
        for unit in (*model.blocks, model):
            fully_shard(unit, mesh=mesh)
        return model
    if kind == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    return jobs.sharded(kind, jobs.unwrapped, net=model, **({"bucket_cap_mb": 0} if kind == "fairscale" else {}))


def trained(model, lengths):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    torch.manual_seed(rank())
    for length in lengths:
        optimizer.zero_grad()
        step_for(model, length)().backward()
        optimizer.step()
    return [getattr(weight, "to_local", weight.detach)().detach().clone() for weight in model.parameters()]


def least_peak(model, step):
    """torch's profiler misses a collective's buffer being freed whenever gloo's thread is the last to hold it."""
    return min(peak(model, step) for _ in range(5))


def fit_on_other_batches(kind):
    length = (64, 128)[rank()]
    model, plain = parallel(kind), parallel(kind)
    budget = int(0.6 * ckptwrap.profile(model, step_for(model, 128)).peak_bytes)
    plan = fit(model, step_for(model, length), budget)
    assert_close(trained(model, [length] * 2), trained(plain, [length] * 2), rtol=0, atol=0)
    if kind in ("ddp", "fsdp2"):
        assert least_peak(model, step_for(model, length)) <= budget
    assert plan.peak_bytes <= plan.budget_bytes and any(block.wrapped for block in plan.blocks)
    plan.apply(Net(depth=4).to(device()))
    return plan.blocks


@pytest.mark.parametrize("kind", ["ddp", "fsdp2", "replicated shards", "fsdp1", "fairscale"])
def test_ranks_agree_on_a_plan_that_fits_each(pair, kind):
    first, second = pair.run(fit_on_other_batches, kind)
    assert first == second


def fit_with_split_weights():
    model, plain = parallel("tensor"), parallel("tensor")
    budget = int((0.6, 0.9)[rank()] * ckptwrap.profile(model, step_for(model)).unwrapped_peak_bytes)
    plan = fit(model, step_for(model), budget, minimize="flops")
    assert_close(trained(model, [128] * 3), trained(plain, [128] * 3), rtol=0, atol=0)
    assert least_peak(model, step_for(model)) <= budget
    assert any(block.keep for block in plan.blocks)
    return plan.blocks


def test_tensor_parallel_ranks_agree_on_a_plan_that_keeps_results(pair):
    first, second = pair.run(fit_with_split_weights)
    assert first == second


def out_of_reach_on_one(kind):
    model = parallel(kind)
    with pytest.raises(ckptwrap.BudgetError, match="on rank 1") as caught:
        fit(model, step_for(model, (8, 512)[rank()]), "1 MiB")
    trained(model, [8])
    return caught.value.floor_bytes


@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_a_budget_out_of_reach_on_one_rank_raises_on_both(pair, kind):
    first, second = pair.run(out_of_reach_on_one, kind)
    assert first == second > 2**20


def autofit_on_other_batches(kind):
    lengths = [(64, 128, 96, 32), (128, 48, 128, 64)][rank()]
    model, plain, seen = ckptwrap.autofit(parallel(kind), 0.6), parallel(kind), []
    norm = next(module for module in model.modules() if isinstance(module, nn.LayerNorm))
    norm.register_forward_hook(lambda *_: seen.append(ckptwrap.is_checkpointing()))
    assert_close(trained(model, lengths), trained(plain, lengths), rtol=0, atol=0)
    assert seen[0]
    assert least_peak(model, step_for(model)) <= 0.65 * peak(plain, step_for(plain))


def autofit_over_transformers_checkpointing(order):
    import transformers as hf

    def train(steps):
        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 4, "num_attention_heads": 2}
        model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=64, use_cache=False, **sizes)).to(device())
        for name in steps:
            if name == "shard":
                for unit in (*model.model.layers, model):
                    fully_shard(unit, mesh=jobs.mesh())
            else:
                model.gradient_checkpointing_enable() if name == "enable" else ckptwrap.autofit(model, "1 GiB")
        optimizer, losses, replays = torch.optim.SGD(model.parameters(), 0.1), [], Log()
        model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: replays.append(len(losses)))
        for length in (128, 128, 64 + rank()):
            tokens = torch.randint(64, (2, length), generator=torch.Generator().manual_seed(rank())).to(device())
            losses.append(loss := model(input_ids=tokens, labels=tokens).loss)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return losses, len(replays) - len(losses)

    (losses, replays), (expected, theirs) = train(order), train(("shard", "enable"))
    assert_close(losses, expected, rtol=0, atol=0)
    assert (replays, theirs) == (1, 3)


@pytest.mark.parametrize("order", [("autofit", "enable", "shard"), ("shard", "enable", "autofit")])
def test_autofit_takes_over_from_transformers_checkpointing_under_fsdp2(pair, order):
    pair.run(autofit_over_transformers_checkpointing, order)


@pytest.mark.parametrize("kind", ["ddp", "fsdp2", "replicated shards", "fsdp1"])
def test_autofit_lets_each_rank_choose(pair, kind):
    pair.run(autofit_on_other_batches, kind)


def step_fails_on_one():
    model = parallel("ddp")

    def step():
        loss = step_for(model)()
        if rank() == 1:
            raise KeyError("bad batch")
        return loss

    with pytest.raises((ckptwrap.CheckpointError, KeyError)[rank()], match="bad batch"):
        fit(model, step, 0.6)


def test_a_step_that_fails_on_one_rank_raises_on_both(pair):
    pair.run(step_fails_on_one)


def front_end_trials(kind):
    model, plain = parallel(kind), parallel(kind)
    step = step_for(model, 64)
    ckptwrap.PipelineGradientCheckpointConfig.from_budget([model], [step], "64 MiB", num_microbatches=1)
    ckptwrap.GradientCheckpointer("memory").apply_checkpointing(model, step=step)
    assert_close(trained(model, [64] * 2), trained(plain, [64] * 2), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["fsdp1", "fsdp2"])
def test_the_front_ends_trials_leave_a_sharded_model_as_it_was(pair, kind):
    pair.run(front_end_trials, kind)
