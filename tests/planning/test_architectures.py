"""`fit` on small versions of published architectures: it finds their blocks, holds a budget and changes no bit."""

import re

import pytest
import torch
import transformers as hf

import ckptwrap
from tests.planning.models import fit, floor_of, peak

SIZES = {"hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 4, "num_attention_heads": 2}
TEXT = {**SIZES, "vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = {**TEXT, "num_key_value_heads": 2, "head_dim": 16}
IMAGE = {**SIZES, "image_size": 32, "patch_size": 4}
SEQ2SEQ = {"vocab_size": 64, "d_model": 32, "pad_token_id": 0, "decoder_start_token_id": 0}
BART = {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 96))
} | SEQ2SEQ
T5 = {**SEQ2SEQ, "num_layers": 2, "num_heads": 2, "d_kv": 16, "d_ff": 96}
WAVE = {**SIZES, "conv_dim": (8, 8), "conv_stride": (4, 2), "conv_kernel": (8, 3), "num_conv_pos_embeddings": 4}
WAVE |= {"num_conv_pos_embedding_groups": 2, "layerdrop": 0.0}
STAGES = {"hidden_sizes": [16, 32], "depths": [2, 2]}


def text(length=64):
    tokens = torch.randint(3, 64, (2, length))
    return {"input_ids": tokens, "labels": tokens}


def images():
    return {"pixel_values": torch.randn(4, 3, 32, 32), "labels": torch.tensor([0, 1, 1, 0])}


def audio():
    return {"input_values": torch.randn(2, 512), "labels": torch.tensor([0, 1])}


def speech():
    return {"input_features": torch.randn(2, 8, 128), "labels": torch.randint(3, 64, (2, 32))}


def short_text():
    return text(24)


CAUSAL, MASKED, TRANSLATION = hf.AutoModelForCausalLM, hf.AutoModelForMaskedLM, hf.AutoModelForSeq2SeqLM
VISION, AUDIO = hf.AutoModelForImageClassification, hf.AutoModelForAudioClassification
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 48}

# The model's type: its head, configuration, batch, and the class of its blocks.
ARCHITECTURES = {
    "llama": (CAUSAL, DECODER, text, "LlamaDecoderLayer"),
    "qwen3": (CAUSAL, DECODER, text, "Qwen3DecoderLayer"),
    "gemma2": (CAUSAL, DECODER, text, "Gemma2DecoderLayer"),
    "phi": (CAUSAL, TEXT, text, "PhiDecoderLayer"),
    "gpt2": (CAUSAL, {**TEXT, "n_inner": 96}, text, "GPT2Block"),
    "gpt_neox": (CAUSAL, TEXT, text, "GPTNeoXLayer"),
    "opt": (CAUSAL, {**TEXT, "ffn_dim": 96, "word_embed_proj_dim": 32}, text, "OPTDecoderLayer"),
    "bloom": (CAUSAL, TEXT, text, "BloomBlock"),
    "falcon": (CAUSAL, TEXT, text, "FalconDecoderLayer"),
    "bert": (MASKED, TEXT, text, "BertLayer"),
    "albert": (MASKED, {**TEXT, "embedding_size": 16}, text, "AlbertLayer"),
    "deberta-v2": (MASKED, TEXT, text, "DebertaV2Layer"),
    "modernbert": (MASKED, {**TEXT, "cls_token_id": 1, "sep_token_id": 2}, text, "ModernBertEncoderLayer"),
    "mixtral": (CAUSAL, {**DECODER, "num_local_experts": 4}, text, "MixtralDecoderLayer"),
    "qwen3_moe": (CAUSAL, {**DECODER, **EXPERTS, "num_experts": 4}, text, "Qwen3MoeDecoderLayer"),
    "switch_transformers": (
        TRANSLATION,
        {
            **T5,
            "num_decoder_layers": 2,
            "num_experts": 2,
            "num_sparse_encoder_layers": 1,
            "num_sparse_decoder_layers": 1,
        },
        text,
        "SwitchTransformersBlock",
    ),
    "mamba": (CAUSAL, {**TEXT, "state_size": 4}, short_text, "MambaBlock"),
    "mamba2": (
        CAUSAL,
        {**TEXT, "num_heads": 4, "head_dim": 16, "n_groups": 1, "state_size": 8, "chunk_size": 16},
        text,
        "Mamba2Block",
    ),
    "t5": (TRANSLATION, T5, text, "T5Block"),
    "bart": (TRANSLATION, BART, text, "Bart..coderLayer"),
    "vit": (VISION, IMAGE, images, "ViTLayer"),
    "dinov2": (VISION, {**IMAGE, "drop_path_rate": 0.1}, images, "Dinov2Layer"),
    "swin": (
        VISION,
        {"image_size": 32, "patch_size": 2, "embed_dim": 16, "depths": [2, 2], "num_heads": [2, 2], "window_size": 4},
        images,
        "SwinLayer",
    ),
    "resnet": (VISION, {**STAGES, "embedding_size": 4, "hidden_sizes": [32, 64]}, images, "ResNetBottleNeckLayer"),
    "convnext": (VISION, {**STAGES, "num_stages": 2, "patch_size": 2}, images, "ConvNextLayer"),
    "mobilenet_v2": (VISION, {"image_size": 32, "depth_multiplier": 0.25}, images, "MobileNetV2InvertedResidual"),
    "wav2vec2": (AUDIO, WAVE, audio, "Wav2Vec2EncoderLayer"),
    "whisper": (
        hf.AutoModelForSpeechSeq2Seq,
        {**BART, "num_mel_bins": 8, "max_source_positions": 64, "bos_token_id": 1, "eos_token_id": 2},
        speech,
        "Whisper..coderLayer",
    ),
}


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_fit_holds_a_budget_exactly(model_type, device):
    head, options, make_batch, block_class = ARCHITECTURES[model_type]
    model = head.from_config(hf.AutoConfig.for_model(model_type, **options)).train().to(device)
    batch = {name: tensor.to(device) for name, tensor in make_batch().items()}

    def step():
        return model(**batch).loss

    budget = int(0.7 * peak(model, step))
    if device.type == "cuda":  # its kernels' scratch memory can outweigh so small a model
        budget = max(budget, floor_of(model, step))
    plan = fit(model, step, budget, minimize="flops")

    expected = {name for name, module in model.named_modules() if re.fullmatch(block_class, type(module).__name__)}
    assert expected and expected <= {block.name for block in plan.blocks}
    assert ckptwrap.verify(model, step)
    assert peak(model, step) <= budget
