import subprocess
import sys
from pathlib import Path

DEEP = """
import torch, ckptwrap
layer = torch.nn.Linear(2, 2)
def step():
    x = layer(torch.ones(2))
    for _ in range(30_000):
        x = x + x * 0
    return x.sum()
assert ckptwrap.verify(layer, step)
"""


def test_a_deep_graph_that_was_walked_is_freed_without_a_crash():
    assert subprocess.run([sys.executable, "-c", DEEP], cwd=Path(__file__).parents[2]).returncode == 0
