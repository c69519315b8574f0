"""Fine-tunes a small pretrained language model for a few steps, within half of its unwrapped memory."""

import time
from pathlib import Path

import torch
import transformers
from tqdm import tqdm

import ckptwrap

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH, LENGTH, STEPS = 1, 512, 5
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def load(text: str) -> tuple[torch.nn.Module, torch.Tensor]:
    try:
        tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(text, verbose=False)["input_ids"]
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    except OSError as error:
        print(f"{MODEL} cannot be downloaded ({type(error).__name__}), so this run uses random weights.")
        sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
        config = transformers.LlamaConfig(vocab_size=49152, num_hidden_layers=30, tie_word_embeddings=True, **sizes)
        model, tokens = transformers.LlamaForCausalLM(config), list(text.encode())
    batches = torch.tensor(tokens[: STEPS * BATCH * LENGTH]).view(STEPS, BATCH, LENGTH)
    return model.to(DEVICE).train(), batches.to(DEVICE)


def main() -> None:
    manual = "\n".join(page.read_text() for page in sorted((Path(__file__).parents[1] / "docs").glob("*.md")))
    model, batches = load(manual)

    def step(batch: torch.Tensor = batches[0]) -> torch.Tensor:
        return model(input_ids=batch, labels=batch, use_cache=False).loss

    def timed_gradients() -> tuple[float, list[torch.Tensor]]:
        model.zero_grad()
        start = time.perf_counter()
        step().backward()
        gradients = [weight.grad.cpu() for weight in model.parameters()]
        return time.perf_counter() - start, gradients

    unwrapped_bytes = ckptwrap.fit(model, step, budget=1.0).peak_bytes  # measures, and wraps nothing
    unwrapped_seconds, expected = timed_gradients()
    plan = ckptwrap.fit(model, step, budget=unwrapped_bytes // 2)
    wrapped_seconds, found = timed_gradients()
    identical = all(map(torch.equal, found, expected))
    print(f"\n{plan}\n")

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for batch in (bar := tqdm(batches, desc="fine-tuning on this project's manual")):
        optimizer.zero_grad()
        loss = step(batch)
        loss.backward()
        optimizer.step()
        bar.set_postfix(loss=f"{loss.item():.3f}")

    print(f"\nunwrapped: peak {unwrapped_bytes / 2**20:5.0f} MiB, step {unwrapped_seconds:.2f} s")
    print(f"wrapped:   peak {plan.peak_bytes / 2**20:5.0f} MiB, step {wrapped_seconds:.2f} s")
    print("gradients are identical" if identical else "GRADIENTS DIFFER")
    raise SystemExit(not identical)


if __name__ == "__main__":
    main()
