"""Speech and multimodal models are built whole, with an input of each kind, or refused by name."""

import pytest
import torch
import transformers as hf

from benchmarks import yardstick
from ckptwrap import Plan
from ckptwrap.cli import pasting
from tests.cli.test_dry_run import answer
from tests.cli.test_main import _in_a_folder, load, run  # noqa: F401

SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SMALL | {"vocab_size": 128, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}
VISION = SMALL | {"image_size": 32, "patch_size": 8}
SPEECH = {
    "d_model": 32,
    "encoder_layers": 2,
    "encoder_attention_heads": 2,
    "encoder_ffn_dim": 64,
    "max_source_positions": 50,
}
DECODER = {
    "decoder_layers": 2,
    "decoder_attention_heads": 2,
    "decoder_ffn_dim": 64,
    "vocab_size": 128,
    "pad_token_id": 0,
}
ROTARY = {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3], "partial_rotary_factor": 1.0}}
GRID = {"depth": 2, "num_heads": 2, "hidden_size": 32, "patch_size": 8}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}


def both(text=None, vision=VISION, **more):
    return {"text_config": TEXT | (text or {}), "vision_config": vision, "image_token_id": 127} | more


MODELS = {
    "WhisperForConditionalGeneration": SPEECH | DECODER | {"decoder_start_token_id": 1},
    "Wav2Vec2ForCTC": SMALL | {"conv_dim": [8, 8], "conv_stride": [80, 40], "conv_kernel": [80, 40]},
    "Qwen2AudioForConditionalGeneration": {"audio_config": SPEECH, "text_config": TEXT, "audio_token_index": 127},
    "LlavaForConditionalGeneration": both(vision_feature_layer=-1),
    "LlavaNextForConditionalGeneration": both(image_grid_pinpoints=[[32, 64], [64, 64]], vision_feature_layer=-1),
    "Gemma3ForConditionalGeneration": both(mm_tokens_per_image=4),
    "Idefics3ForConditionalGeneration": both(pad_token_id=0),
    "Mistral3ForConditionalGeneration": both(vision=VISION | {"head_dim": 16}),
    "Qwen2VLForConditionalGeneration": both(ROTARY, GRID | {"embed_dim": 32}),
    "Qwen3_5ForConditionalGeneration": both(
        ROTARY | LINEAR | {"layer_types": ["linear_attention", "full_attention"]},
        GRID | {"out_hidden_size": 32, "intermediate_size": 64},
    ),
    "MllamaForConditionalGeneration": both(
        {"cross_attention_layers": [1]},
        VISION | {"num_global_layers": 1, "intermediate_layers_indices": [0], "vision_output_dim": 64},
    ),
}
ANY_SIZE = ("Qwen2VL", "Qwen3_5", "Mistral3")


@pytest.fixture(autouse=True)
def _without_a_gpu(_in_a_folder, monkeypatch):  # noqa: F811
    monkeypatch.setattr("ckptwrap.devices.cards.installed", lambda: None)


def saved(name, settings):
    config = getattr(hf, name).config_class(**settings, architectures=[name])
    config.save_pretrained("folder")
    return config


@pytest.mark.parametrize("name", MODELS)
def test_every_tower_is_counted_and_trained_and_the_plan_holds(capfd, name):
    whole = getattr(hf, name)(saved(name, MODELS[name]))
    side = 64 if name.startswith(ANY_SIZE) else None
    flags = f"--batch-size 2 --length 16 --save plan.json --minimize flops {f'--image-size {side}' if side else ''}"
    found = answer(capfd, f"./folder --dry-run {flags}")
    assert found["weights_bytes"] == sum(each.nbytes for each in (*whole.parameters(), *whole.buffers()))
    assert any(note.startswith("Each sample has") for note in found["notes"])

    model, step = load("./folder", batch_size=2, length=16, image_size=side, device=torch.device("cpu"))
    peak = yardstick.peak_bytes(Plan.load("plan.json").apply(model), step)
    assert peak == pytest.approx(found["activations_bytes"], rel=0.05)
    model.zero_grad()
    step().backward()
    for tower in model.base_model.children():
        assert any(weight.grad is not None for weight in tower.parameters()) or not [*tower.parameters()]


@pytest.mark.parametrize("name", ["WhisperForConditionalGeneration", "Gemma3ForConditionalGeneration"])
def test_a_qlora_plan_applies_to_the_model_that_the_pasted_lines_load(capfd, name):
    pytest.importorskip("bitsandbytes"), pytest.importorskip("peft")
    getattr(hf, name)(saved(name, MODELS[name])).save_pretrained("folder")
    flags = "--dtype bf16 --autocast --quantize nf4 --lora 2 --length 16 --budget 0.9 --save plan.json"
    status, out, err = run(capfd, f"./folder {flags}")
    assert status == 0, err
    lines = out.partition(pasting.HEADING)[2].replace("=quantization)", "=quantization, device_map='cpu')")
    exec(lines.partition("arguments =")[0], names := {})
    assert (
        any(block.wrapped for block in names["plan"].blocks) and type(names["model"].get_base_model()).__name__ == name
    )


def test_a_config_that_names_no_class_is_built_whole(capfd):
    hf.WhisperConfig(**MODELS["WhisperForConditionalGeneration"], dtype="bfloat16").save_pretrained("folder")
    notes = " ".join(answer(capfd, "./folder --gpu T4 --length 16")["notes"])
    assert "for WhisperForConditionalGeneration in float32" in notes and "--dtype bfloat16" in notes


def test_the_answer_gives_a_length_that_was_left_out(capfd):
    (config := hf.WhisperConfig(**MODELS["WhisperForConditionalGeneration"])).save_pretrained("folder")
    assert f"batch of 1 x {config.max_target_positions} " in answer(capfd, "./folder --gpu T4")["notes"][0]


@pytest.mark.parametrize(
    ("name", "settings", "flags", "message"),
    [
        ("CLIPModel", {"text_config": SMALL, "vision_config": VISION}, "", "no step is known for CLIPModel, and"),
        ("Wav2Vec2ForPreTraining", SMALL, "", "no step is known for Wav2Vec2ForPreTraining"),
        (
            "Phi4MultimodalForCausalLM",
            TEXT | {"vision_config": SMALL, "audio_config": {"num_blocks": 1}},
            "",
            "no input is known for 'model.embed_tokens_extend.image_embed",
        ),
        ("LlavaForConditionalGeneration", both(vision_feature_layer=9), "", "no batch is known for Llava"),
        ("LlavaForConditionalGeneration", both(), "--image-size 64", "--image-size would have no effect"),
    ],
)
def test_what_cannot_be_built_whole_is_refused_by_name(capfd, name, settings, flags, message):
    saved(name, settings)
    status, out, err = run(capfd, f"./folder --gpu H100 {flags}")
    assert status == 1 and not out and message in err and (flags or "file.py:function" in err)
