"""Unsloth's own LoRA set-up. It must be imported before transformers, so this module stands apart from the others."""

import os

import torch

from benchmarks.gpu.rows import Row, measure


def run(folder: str, length: int, in_4_bits: bool, rounds: int, row: Row) -> None:
    os.environ["UNSLOTH_DISABLE_STATISTICS"] = "1"  # it would report them over the network
    os.chdir(folder)  # it writes a cache to the working directory
    from unsloth import FastLanguageModel

    options = {"max_seq_length": length, "dtype": torch.bfloat16, "load_in_4bit": in_4_bits, "fix_tokenizer": False}
    model, _ = FastLanguageModel.from_pretrained(folder, **options)
    model = FastLanguageModel.get_peft_model(model, r=16, lora_dropout=0, use_gradient_checkpointing="unsloth")
    FastLanguageModel.for_training(model)
    tokens = torch.randint(model.config.vocab_size, (1, length), device="cuda")

    def step() -> torch.Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            return model(input_ids=tokens, labels=tokens).loss

    measure(row, model, step, rounds, "cuda")
    row.note = f"under autocast; {torch.cuda.memory_allocated() / 2**20:,.0f} MiB resident"
