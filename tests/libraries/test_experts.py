"""peft's LoRA on experts that are one tensor, which it parametrizes anew in every forward."""

import pytest
import torch

from tests.libraries import checks


def build():
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = transformers.MixtralForCausalLM(
        transformers.MixtralConfig(vocab_size=32, num_hidden_layers=6, use_cache=False, **sizes)
    )
    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    return peft.inject_adapter_in_model(config, model).train()


@pytest.mark.parametrize("keep", [None, ()])
def test_no_copy_of_the_experts_is_held(keep):
    checks.check_keep(build, keep, 32)
