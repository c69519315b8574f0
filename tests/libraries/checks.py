"""What must hold of a language model whose blocks use another library's kernels or weights."""

import pytest
import torch
from torch.testing import assert_close

import ckptwrap
from benchmarks import peers, yardstick
from tests.oracle import descend
from tests.planning.models import fit, floor_of, outcome


def llama(device, depth=4, width=64):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_attention_heads": 2, "num_hidden_layers": depth}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, use_cache=False, **sizes)).to(device)


def with_adapters(model):
    """They start at zero, so the first step says nothing of the later ones."""
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj", "down_proj"], lora_dropout=0.1)
    return peft.inject_adapter_in_model(config, model).train()


def step_for(model, length):
    tokens = torch.randint(32, (1, length), generator=torch.Generator().manual_seed(0)).to(model.device)
    return lambda: model(tokens, labels=tokens).loss


def assert_trains_alike(model, plain, length):
    for _ in range(3):
        assert_close(*(outcome(each, step_for(each, length)) for each in (model, plain)), rtol=0, atol=0)
        descend(model), descend(plain)


def check_keep(build, keep, length):
    """The same bits, less memory, and for kept products less work than a whole replay."""
    model, plain, peer = build(), build(), build()
    ckptwrap.apply_checkpointing(model, keep=keep)
    peers.whole_blocks(peer.model.layers)
    assert_trains_alike(model, plain, length)
    ours, unwrapped, theirs = (yardstick.peak_bytes(each, step_for(each, length)) for each in (model, plain, peer))
    assert ours <= (1.05 * theirs if keep is None else 0.9 * unwrapped)
    if keep:
        assert yardstick.flops(step_for(model, length)) < yardstick.flops(step_for(peer, length))


def check_fit(build, length):
    """Every budget from torch's all-blocks peak up is held."""
    model, plain, peer = build(), build(), build()
    peers.whole_blocks(peer.model.layers)
    lowest, highest = (yardstick.peak_bytes(each, step_for(each, length)) for each in (peer, build()))
    step = step_for(model, length)
    assert floor_of(model, step) <= lowest
    for budget in (lowest, (lowest + highest) // 2):
        plan = fit(model, step, budget, minimize="flops")
        assert yardstick.peak_bytes(model, step) <= budget
        assert all("#" in name for block in plan.blocks for name in block.keep or ())
    assert any(block.keep for block in plan.blocks)
    assert_trains_alike(model, plain, length)


def check_planning(build, length):
    """It needs little more than torch's all-blocks peak."""
    model, peer = build(), build()
    peers.whole_blocks(peer.model.layers)
    lowest, step = yardstick.peak_bytes(peer, step_for(peer, length)), step_for(model, length)
    step().backward()
    assert yardstick.peak_of(lambda: fit(model, step, lowest, minimize="flops")) <= 1.1 * lowest
