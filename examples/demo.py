"""Fine-tunes a small pretrained language model in the memory that torch's checkpoint needs, and compares the two."""

import copy
import functools
import statistics
from pathlib import Path

import torch
import transformers
from torch import nn

import ckptwrap
from benchmarks import peers, timing, yardstick

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH, BATCHES, EPOCHS, ROUNDS = 512, 2, 4, 3
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def load(text: str) -> tuple[nn.Module, torch.Tensor]:
    try:
        tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(text, verbose=False)["input_ids"]
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    except OSError as error:
        print(f"{MODEL} cannot be downloaded ({type(error).__name__}), so this run uses random weights.")
        sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
        config = transformers.LlamaConfig(vocab_size=49152, num_hidden_layers=30, tie_word_embeddings=True, **sizes)
        model, tokens = transformers.LlamaForCausalLM(config), list(text.encode())
    batches = torch.tensor(tokens[: BATCHES * LENGTH]).view(BATCHES, 1, LENGTH)
    return model.to(DEVICE).train(), batches.to(DEVICE)


def loss_of(model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
    return model(input_ids=batch, labels=batch, use_cache=False).loss


def gradients(model: nn.Module, batch: torch.Tensor) -> list[torch.Tensor]:
    model.zero_grad()
    loss_of(model, batch).backward()
    return [weight.grad for weight in model.parameters()]


def main() -> None:
    model, batches = load((Path(__file__).parents[1] / "docs" / "budgets.md").read_text())
    plain, peer = (copy.deepcopy(model, {id(weight): weight for weight in model.parameters()}) for _ in range(2))
    peers.whole_blocks(peer.model.layers)
    rivals = {"unwrapped": plain, "torch's checkpoint": peer, "fit at that peak": model}
    steps = {name: functools.partial(loss_of, rival, batches[0]) for name, rival in rivals.items()}

    budget = yardstick.peak_bytes(peer, steps["torch's checkpoint"])
    print(f"\n{ckptwrap.fit(model, steps['fit at that peak'], budget)}\n")
    torch.use_deterministic_algorithms(DEVICE == "cuda", warn_only=True)
    is_identical = all(map(torch.equal, gradients(plain, batches[0]), gradients(model, batches[0])))
    torch.use_deterministic_algorithms(False)

    print(f"Timing {ROUNDS} steps of each, in turn.", flush=True)
    for name, seconds in timing.seconds(steps, ROUNDS - 1, DEVICE).items():
        peak = yardstick.peak_bytes(rivals[name], steps[name])
        print(f"{name:20}peak {peak / 2**20:5.0f} MiB, step {seconds:.2f} s", flush=True)
    print("fit's gradients are the unwrapped model's, bit for bit." if is_identical else "THE GRADIENTS DIFFER.")

    print("\nFine-tuning on a page of this project's manual.")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for epoch in range(1, EPOCHS + 1):
        losses = []
        for batch in batches:
            optimizer.zero_grad()
            (loss := loss_of(model, batch)).backward()
            optimizer.step()
            losses.append(loss.item())
        print(f"epoch {epoch}: loss {statistics.mean(losses):.3f}", flush=True)
    raise SystemExit(not is_identical)


if __name__ == "__main__":
    main()
