"""Preference tuning with LoRA on long prompts with TRL's own trainer, within a memory budget.

python -m examples.dpo
"""

import argparse
import random
import tempfile

import datasets
import peft
import torch
import transformers
import trl

import ckptwrap


def pairs(count: int, numbers: int) -> datasets.Dataset:
    """Each prompt lists numbers and asks for the last. The preferred answer is right."""
    draw, rows = random.Random(0), []
    for _ in range(count):
        listed = [draw.randrange(100) for _ in range(numbers)]
        prompt = f"The list is {' '.join(map(str, listed))} and its last number is"
        rows.append({"prompt": prompt, "chosen": f" {listed[-1]}", "rejected": f" {listed[-1] + 1}"})
    return datasets.Dataset.from_list(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--budget", default="750 MiB")
    parser.add_argument("--numbers", type=int, default=100, help="in each prompt")
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()

    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    has_gpu = torch.cuda.is_available()
    with tempfile.TemporaryDirectory() as folder:
        settings = trl.DPOConfig(
            folder,
            max_steps=options.steps,
            per_device_train_batch_size=1,
            max_length=None,
            use_cpu=not has_gpu,
            bf16=has_gpu,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        adapter = peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
        data = pairs(options.steps, options.numbers)
        trainer = trl.DPOTrainer(model, args=settings, train_dataset=data, peft_config=adapter)
        ckptwrap.autofit(trainer.model, options.budget, exact=False)  # the one line to add
        trainer.train()
    print(ckptwrap.status(trainer.model))


if __name__ == "__main__":
    main()
