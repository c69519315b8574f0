"""Fine-tunes SmolLM2 with transformers' Trainer twice: with the Trainer's own checkpointing, and with `autofit`.

Each job has a new process, and a GPU if there is one. The text is this project's manual, in passages of varying length.
"""

import argparse
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

import ckptwrap
from benchmarks import yardstick

TEXT = Path(__file__).parents[1] / "docs" / "budgets.md"
PASSAGES, BATCH_SIZE, SHORTEST, LONGEST = 8, 2, 32, 320


class Result(NamedTuple):
    """One job's peak, including weights and optimizer, and the time and mean loss of each epoch."""

    peak_bytes: int
    seconds: list[float]
    losses: list[float]


def fine_tune(options: argparse.Namespace, with_autofit: bool) -> Result:
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    has_gpu, log = torch.cuda.is_available(), Log()
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            num_train_epochs=options.epochs,
            per_device_train_batch_size=BATCH_SIZE,
            learning_rate=1e-4,
            use_cpu=not has_gpu,
            bf16=has_gpu and torch.cuda.is_bf16_supported(),
            logging_strategy="epoch",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **({} if with_autofit else {"gradient_checkpointing": True}),
        )
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        trainer = transformers.Trainer(model, settings, collator, passages(tokenizer), callbacks=[log])
        trainer.remove_callback(transformers.PrinterCallback)
        if with_autofit:
            ckptwrap.autofit(model, options.budget)  # the one line to add
        peak_bytes = peak_of(trainer.train, model)
    if with_autofit:
        summary, *_ = str(ckptwrap.status(model)).split("\n\n")  # the rest is the last step's plan
        print(summary, flush=True)
    return Result(peak_bytes, log.seconds, log.losses)


def passages(tokenizer: transformers.PreTrainedTokenizerBase) -> list[dict[str, list[int]]]:
    tokens, draw = tokenizer(TEXT.read_text(encoding="utf-8"), verbose=False)["input_ids"], random.Random(0)
    lengths = [draw.randint(SHORTEST, LONGEST) for _ in range(PASSAGES)]
    starts = [draw.randrange(len(tokens) - length) for length in lengths]
    return [{"input_ids": tokens[start : start + length]} for start, length in zip(starts, lengths)]


def peak_of(train: Callable[[], object], model: torch.nn.Module) -> int:
    """Measure with the GPU's allocator or torch's profiler, so that the library does not grade itself."""
    if not torch.cuda.is_available():
        return sum(weight.nbytes for weight in model.parameters()) + yardstick.peak_of(train)
    train()
    return torch.cuda.max_memory_allocated()


class Log(transformers.TrainerCallback):
    """Prints and keeps each epoch's loss and time."""

    def __init__(self) -> None:
        self.seconds: list[float] = []
        self.losses: list[float] = []

    def on_epoch_begin(self, *_: object, **__: object) -> None:
        self._start = time.perf_counter()

    def on_log(self, *_: object, logs: dict[str, float], **__: object) -> None:
        if "loss" in logs:  # reading the loss has waited for the GPU
            self.seconds.append(time.perf_counter() - self._start)
            self.losses.append(logs["loss"])
            print(f"  epoch {len(self.losses)}: loss {logs['loss']:.3f} in {self.seconds[-1]:.1f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder")
    parser.add_argument("--budget", default="600 MiB", help='for activations; "auto" takes what the device has free')
    parser.add_argument("--epochs", type=int, default=4)
    options = parser.parse_args()
    if options.epochs < 2:
        parser.error("--epochs must be at least 2, to see the loss fall.")

    # With several GPUs in sight, the Trainer would use DataParallel.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU"
    print(f"Fine-tuning {options.model} on {device}, on {PASSAGES} passages of {SHORTEST} to {LONGEST} tokens.")
    jobs, results = {"gradient_checkpointing=True": False, f'autofit(model, "{options.budget}")': True}, {}
    for name, with_autofit in jobs.items():
        print(f"\n{name}", flush=True)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results[name] = process.submit(fine_tune, options, with_autofit).result()

    print(f"\n{'':30}{'peak':>11}{'first epoch':>14}{'later epochs':>15}   loss")
    for name, (peak_bytes, (first, *later), losses) in results.items():
        times = f"{first:12.1f} s{statistics.mean(later):13.1f} s"
        print(f"{name:30}{peak_bytes / 2**20:7,.0f} MiB{times}   {losses[0]:.3f} to {losses[-1]:.3f}")
    print("\nA peak includes weights, gradients and the optimizer's state. The first epoch includes autofit's tracing.")
    theirs, ours = (result.losses for result in results.values())
    print(f"The two jobs' losses differ by at most {max(abs(a - b) for a, b in zip(theirs, ours)):.2g}.")
    if not ours[-1] < ours[0]:
        raise SystemExit("The loss did not fall.")


if __name__ == "__main__":
    main()
