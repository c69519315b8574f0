"""`make demo`, offline, on a tiny model."""

import re
import subprocess
import sys
from pathlib import Path

import tokenizers
import transformers

ROOT = Path(__file__).parents[1]


def test_both_jobs_learn_alike_and_print_their_peaks(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.BPE())
    words.train_from_iterator([(ROOT / "README.md").read_text()], tokenizers.trainers.BpeTrainer(vocab_size=200))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    tokenizer.save_pretrained(tmp_path)
    sizes = {"hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 4, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(
        tmp_path
    )

    command = [sys.executable, "-m", "examples.demo", "--model", tmp_path, "--budget", "4 MiB", "--epochs", "2"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    theirs, ours = re.findall(r"(\d+) MiB .* s +([\d.]+) to ([\d.]+)\n", run.stdout)
    assert int(theirs[0]) > 0 and int(ours[0]) > 0
    assert float(ours[2]) < float(ours[1])
    assert abs(float(ours[2]) - float(theirs[2])) < 0.01  # a GPU's kernels need not repeat their bits
    assert "Steps: 8, of which 0 over the budget" in run.stdout
