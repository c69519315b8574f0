"""One span of one storage, on its way out to a tier and back."""

import weakref
from typing import Any

from torch import Tensor, UntypedStorage

from ckptwrap.offload.devices import Link
from ckptwrap.offload.disk import DiskCopy, DiskTransfer
from ckptwrap.offload.layout import ALIGNMENT_BYTES, Span, View
from ckptwrap.offload.pinned import PinnedCopy, StreamTransfer

Transfer = StreamTransfer | DiskTransfer


def room_on(tier: str, link: Link, nbytes: int) -> PinnedCopy | DiskCopy:
    return PinnedCopy(link, nbytes) if tier == "cpu" else DiskCopy(link, nbytes, tier)


class Claim:
    """Owns a piece's reload buffer. Only tickets that have yet to read it hold the claim, so the last one frees it."""

    buffer: UntypedStorage | None = None
    incoming: tuple[Transfer, Tensor] | None = None


class Piece:
    """Starts its copy out when it is made, and holds its source until `settle`."""

    def __init__(self, storage: UntypedStorage, span: Span, link: Link, tier: str) -> None:
        self.source = weakref.ref(storage)  # torch keeps this object for as long as the memory lives.
        self._span, self._link = span, link
        self._shift_bytes = (storage.data_ptr() + span.start_bytes) % ALIGNMENT_BYTES - span.start_bytes
        self._claim: weakref.ref[Claim] | None = None
        self._reloaded: weakref.ref[UntypedStorage] | None = None
        self._reload_stream: Any = None
        self._copy = room_on(tier, link, span.moved_bytes)
        data = link.empty(span.moved_bytes) if span.packed else span.bytes_on(storage)
        for dense, strided in span.pairs(data, storage):
            link.copy(link.current(), dense, strided)
        self._outgoing: tuple[Transfer, UntypedStorage] | None = self._copy.write(data), storage

    def settle(self) -> None:
        """Wait for the copy out, and let go of the source."""
        if self._outgoing is not None and not self._link.is_capturing():
            self._outgoing[0].finish()
            self._outgoing = None

    def claim(self) -> Claim:
        claim = (self._claim and self._claim()) or Claim()
        self._claim = weakref.ref(claim)
        return claim

    def prefetch(self) -> None:
        claim = self._claim() if self._claim else None
        if claim is not None and self._live_source() is None:
            self._reload(claim)

    def read(self, view: View) -> Tensor:
        source = self._live_source()
        if source is not None:
            if self._outgoing is not None and self._outgoing[0].can_fail:
                self.settle()  # Else a full disk would go unreported.
            return view.on(source)
        link, claim = self._link, self.claim()
        buffer = self._reload(claim)
        if claim.incoming is not None:
            transfer, data = claim.incoming
            transfer.finish()
            for dense, strided in self._span.pairs(data, buffer, self._shift_bytes):
                link.copy(self._reload_stream, strided, dense)
            claim.incoming, self._reloaded = None, weakref.ref(buffer)
        tensor, stream = view.on(buffer, self._shift_bytes), link.current()
        if stream != self._reload_stream:
            link.wait(stream, link.record(self._reload_stream))
            link.lend(tensor, stream)
        return tensor

    def _live_source(self) -> UntypedStorage | None:
        source = self.source()
        # Sharding engines free memory by resizing its storage to nothing.
        return source if source is not None and source.nbytes() >= self._span.stop_bytes else None

    def _reload(self, claim: Claim) -> UntypedStorage:
        """The claim's buffer. The copy into it starts now, unless an earlier one has it covered."""
        if claim.buffer is None and self._reloaded is not None:
            claim.buffer = self._reloaded()
        if claim.buffer is None:
            link, span = self._link, self._span
            buffer = link.empty(span.stop_bytes + self._shift_bytes).untyped_storage()
            data = link.empty(span.moved_bytes) if span.packed else span.bytes_on(buffer, self._shift_bytes)
            claim.incoming = self._copy.read(data), data
            claim.buffer, self._reload_stream = buffer, link.current()
        return claim.buffer
