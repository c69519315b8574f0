"""Room for samples on an accelerator, in pages that are used again, so that no step's peak depends on its samples."""

import threading
import weakref

import torch
from torch import Tensor

from ckptwrap import _compat

_PAGE_BYTES = 2**20
_ALIGNMENT = 16


class Lease:
    """The use of one page. The page is free again once nothing holds the lease."""

    __slots__ = ("__weakref__", "page", "used_bytes")

    def __init__(self, page: Tensor) -> None:
        self.page, self.used_bytes = page, 0


_pages: dict[torch.device, list[tuple[Tensor, weakref.ref[Lease]]]] = {}
_PAGES_KEPT = _compat.cleanup(_pages.clear)
_lock = threading.Lock()


def take(device: torch.device, nbytes: int) -> tuple[Lease, int]:
    """Take `nbytes` of a page, and return its lease and their offset.

    They are the caller's while it holds the lease.
    """
    _compat.in_use(_PAGES_KEPT)
    with _lock:
        pages = _pages.setdefault(device, [])
        for index, (page, reference) in enumerate(pages):
            if (lease := reference()) is None:
                pages[index] = page, weakref.ref(lease := Lease(page))
            if lease.used_bytes + nbytes <= len(page):
                break
        else:
            page = torch.empty(max(_PAGE_BYTES, aligned(nbytes)), dtype=torch.uint8, device=device)
            pages.append((page, weakref.ref(lease := Lease(page))))
        offset, lease.used_bytes = lease.used_bytes, lease.used_bytes + aligned(nbytes)
        return lease, offset


def aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT
