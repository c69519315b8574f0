import weakref

import torch
from torch import nn

from ckptwrap.offload import put, would_move

N = 2**15  # float32 elements
BYTES = 4 * N


def put_away(tensors, tier):
    """Put, and settle."""
    tickets = put(tensors, tier)
    put([], tier)
    return tickets


def watch(tensor):
    return weakref.ref(tensor.untyped_storage())


def blocks(count, width=128):
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(count)))


def run_offloaded(model, x, tier):
    """A stand-in for the engine: everything that a block saves is put at the end of its forward."""
    for block in model:
        cells = []

        def pack(tensor, cells=cells):
            if not would_move(tensor, tier):
                return [tensor.detach().detach]
            cells.append([tensor.detach()])
            return cells[-1]

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda cell: cell[0]()):
            x = block(x)
        cells.reverse()
        for cell, ticket in zip(cells, put([cell[0] for cell in cells], tier)):
            cell[0] = ticket.get
        cells.clear()
    return x


def gradients(model, output):
    return torch.autograd.grad(output.float().square().sum(), list(model.parameters()))
