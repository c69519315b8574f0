import os
import re
import subprocess
import sys
from pathlib import Path

from tests.distributed.harness import LOOPBACK, TIMEOUT_SECONDS

ROOT = Path(__file__).parents[2]


def test_fsdp2_example_trains_under_torchrun():
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--rdzv-conf=is_host=1", "examples/fsdp2.py"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK}
    environment.update(OMP_NUM_THREADS="1", PYTHONPATH=str(ROOT))
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True) as launcher:
        try:
            output, _ = launcher.communicate(timeout=TIMEOUT_SECONDS)
        finally:
            launcher.terminate()  # unlike a kill, this lets torchrun end its workers
    assert launcher.returncode == 0
    assert output.count("are identical") == 2
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]
    assert len(losses) == 5
    assert losses[-1] < losses[0]
