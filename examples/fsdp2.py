"""Checkpointed blocks under FSDP2, on CPUs or GPUs.

torchrun --nproc-per-node 2 examples/fsdp2.py
"""

import datetime
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import ckptwrap

WIDTH, STEPS = 64, 5


def choose_device() -> torch.device:
    if torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]):
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    return device


def main() -> None:
    device = choose_device()
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=datetime.timedelta(minutes=2))
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))

    torch.manual_seed(0)  # the same weights on every rank
    model = nn.Sequential(*(nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True) for _ in range(4)))
    ckptwrap.apply_checkpointing(model)
    for block in model:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    torch.manual_seed(1 + dist.get_rank())  # and different data
    inputs = torch.randn(8, 16, WIDTH, device=device)

    def step() -> Tensor:
        return F.mse_loss(model(inputs), inputs.roll(1, dims=-1))

    verdict = ckptwrap.verify(model, step)
    print(f"rank {dist.get_rank()}: {verdict}\n", end="", flush=True)  # one write, so that ranks do not interleave
    for index in range(STEPS):
        loss = step()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {index}: loss {loss.item():.4f}", flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
