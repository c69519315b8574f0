"""Tells whether other threads of this process may touch what a forward reads."""

import threading

import torch

from ckptwrap import _compat

_users: dict[threading.Thread, torch.device] = {}


def others(besides: int | None = None) -> bool:
    """Whether any thread that runs the user's code is alive, apart from the present thread and `besides`."""
    if threading.active_count() == 1:
        return False
    own = threading.get_ident(), besides
    return any(thread.ident not in own and not _is_ours(thread) for thread in threading.enumerate())


def _is_ours(thread: threading.Thread) -> bool:
    """Whether the thread is this package's, tqdm's monitor, or autograd's, which Python knows as a dummy."""
    return thread.name.startswith(("ckptwrap", "Dummy-")) or type(thread).__module__.startswith("tqdm")


def share_generator(device: torch.device) -> bool:
    """Whether another thread runs checkpointed calls on this device, so that their draws may interleave."""
    thread = threading.current_thread()
    if len(_users) == 1 and _users.get(thread) == device:
        return False
    if _is_ours(thread) and _compat.backward_id() != -1:  # autograd's thread, which works for a thread that waits
        return sum(used == device and other.is_alive() for other, used in list(_users.items())) > 1
    newcomer = thread not in _users
    _users[thread] = device
    if newcomer and thread is not threading.main_thread():
        return True  # sibling threads may be about to start
    if len(_users) == 1:
        return False
    for other in [other for other in list(_users) if not other.is_alive()]:
        _users.pop(other, None)
    return any(other is not thread and used == device for other, used in list(_users.items()))
