"""Sees which blocks backward recomputes, with torch's profiler, so that the engine does not vouch for itself.

Each block ends in an operator of its own, its mark. No derivative contains a mark, so only a replay runs one in
backward.
"""

import torch

from tests.oracle import backward

MARKS = ("atan", "asinh", "erf", "erfc")


def marked(tensor, mark):
    """The sine saves the mark's result, so backward needs that result again."""
    return getattr(tensor, mark)().sin()


def marks_in_backward(*outputs, **options):
    """Run backward, and return the marks that ran in it."""
    with torch.autograd.profiler.profile() as profile:
        backward(*outputs, **options)
    names = {event.name() for event in profile.kineto_results.events()}
    return {mark for mark in MARKS if f"aten::{mark}" in names}
