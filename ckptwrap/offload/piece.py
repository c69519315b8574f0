"""One span of one storage, on its way out to a tier and back."""

import weakref
from typing import Any

from torch import Tensor, UntypedStorage

from ckptwrap import contexts
from ckptwrap.offload.devices import DeviceInterface
from ckptwrap.offload.disk import DiskCopy, DiskTransfer
from ckptwrap.offload.layout import ALIGNMENT_BYTES, Span, View
from ckptwrap.offload.pinned import PinnedCopy, StreamTransfer

Transfer = StreamTransfer | DiskTransfer


def room_on(tier: str, interface: DeviceInterface, nbytes: int) -> PinnedCopy | DiskCopy:
    if contexts.state.dry_run is not None:
        return contexts.state.dry_run.room_on_tier(nbytes)
    return PinnedCopy(interface, nbytes) if tier == "cpu" else DiskCopy(interface, nbytes, tier)


class Claim:
    """Owns a piece's reload buffer. Only tickets that have yet to read it hold the claim, so the last one frees it."""

    buffer: UntypedStorage | None = None
    incoming: tuple[Transfer, Tensor] | None = None


class Piece:
    """One span of one storage on a tier.

    Starts its copy out when it is made, and holds its source until `settle`.
    """

    def __init__(self, storage: UntypedStorage, span: Span, interface: DeviceInterface, tier: str) -> None:
        self.source = weakref.ref(storage)  # torch keeps this object for as long as the memory lives.
        self._span, self._interface = span, interface
        self._shift_bytes = (storage.data_ptr() + span.start_bytes) % ALIGNMENT_BYTES - span.start_bytes
        self._claim: weakref.ref[Claim] | None = None
        self._reloaded: weakref.ref[UntypedStorage] | None = None
        self._reload_stream: Any = None
        self._copy = room_on(tier, interface, span.moved_bytes)
        data = interface.empty(span.moved_bytes) if span.packed else span.bytes_on(storage)
        for dense, strided in span.pairs(data, storage):
            interface.copy(interface.current(), dense, strided)
        self._outgoing: tuple[Transfer, UntypedStorage] | None = self._copy.write(data), storage

    def settle(self) -> None:
        """Wait for the copy out, and let go of the source."""
        if self._outgoing is not None and not self._interface.is_capturing():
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
        interface, claim = self._interface, self.claim()
        buffer = self._reload(claim)
        if claim.incoming is not None:
            transfer, data = claim.incoming
            transfer.finish()
            for dense, strided in self._span.pairs(data, buffer, self._shift_bytes):
                interface.copy(self._reload_stream, strided, dense)
            claim.incoming, self._reloaded = None, weakref.ref(buffer)
        tensor, stream = view.on(buffer, self._shift_bytes), interface.current()
        if stream != self._reload_stream:
            interface.wait(stream, interface.record(self._reload_stream))
            interface.record_stream(tensor, stream)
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
            interface, span = self._interface, self._span
            buffer = interface.empty(span.stop_bytes + self._shift_bytes).untyped_storage()
            data = interface.empty(span.moved_bytes) if span.packed else span.bytes_on(buffer, self._shift_bytes)
            claim.incoming = self._copy.read(data), data
            claim.buffer, self._reload_stream = buffer, interface.current()
        return claim.buffer
