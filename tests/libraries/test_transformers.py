"""Models from transformers and peft, with their caches, collected outputs and adapters."""

import pytest
import torch

from ckptwrap import apply_checkpointing
from tests.oracle import agree, every_keep

transformers = pytest.importorskip("transformers")
pytestmark = every_keep


def llama():
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=16, attention_dropout=0.1, attn_implementation="eager", **sizes)
    return transformers.LlamaForCausalLM(config)


def tokens(device):
    return torch.randint(16, (2, 4)).to(device)


@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
def test_a_decoder_with_a_cache_and_collected_outputs(static, keep, device):
    def run(model):
        cache = transformers.StaticCache(config=model.config, max_cache_len=8) if static else None
        if not static:
            cache = model(tokens(device), use_cache=True).past_key_values
        ids = tokens(device)
        out = model(ids, labels=ids, past_key_values=cache, output_hidden_states=True, output_attentions=True)
        (out.loss + out.hidden_states[1].sum() + out.attentions[0].square().sum()).backward()
        return out.hidden_states, out.attentions, [layer.keys for layer in cache.layers]

    agree(llama(), run, wrap=apply_checkpointing, keep=keep, device=device)


def test_an_encoder_decoder_with_its_cache(keep, device):
    def run(model):
        out = model(tokens(device), labels=tokens(device), use_cache=True)
        out.loss.backward()
        return out.logits, out.past_key_values.get_seq_length()

    config = transformers.T5Config(
        vocab_size=16, d_model=8, d_kv=4, d_ff=8, num_layers=2, num_heads=2, decoder_start_token_id=0
    )
    model = transformers.T5ForConditionalGeneration(config)
    agree(model, run, wrap=apply_checkpointing, keep=keep, device=device)


def test_adapters_switched_before_backward(keep, device):
    peft = pytest.importorskip("peft")

    def config():
        return peft.LoraConfig(r=2, target_modules=["q_proj"], lora_dropout=0.2, init_lora_weights=False)

    def run(model):
        model.set_adapter("default")
        ids = tokens(device)
        loss = model(ids, labels=ids).loss
        with model.disable_adapter():
            loss.backward(retain_graph=True)
        model.set_adapter("other")
        (loss + model(ids, labels=ids).loss).backward()

    model = peft.get_peft_model(llama(), config())
    model.add_adapter("other", config())
    agree(model.train(), run, wrap=apply_checkpointing, keep=keep, device=device)


def test_accelerates_forward_hooks(keep, device):
    hooks = pytest.importorskip("accelerate.hooks")

    def wrap(model, keep):
        first, second = model.model.layers
        hooks.add_hook_to_module(first, hooks.AlignDevicesHook(device))
        apply_checkpointing(model, keep=keep)
        hooks.add_hook_to_module(second, hooks.AlignDevicesHook(device))

    def run(model):
        model(ids := tokens(device), labels=ids).loss.backward()

    agree(llama(), run, wrap=wrap, keep=keep, device=device)
