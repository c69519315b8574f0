"""Ways for a loop to end badly, in a module that a new process imports quickly."""

import os
import signal
import time

import torch


def run_out_of_memory(_):
    raise torch.OutOfMemoryError


def die(_):
    os.kill(os.getpid(), signal.SIGKILL)


def hang(_):
    time.sleep(600)
