"""What an eager trace means for the same step under a compiler."""

from ckptwrap.measure.trace import HostCosts, Trace

_FUSED_SHARE = 0.25  # of an eager operator's time. Fusing spares it most of its passes over memory


def adjust_for_compiler(trace: Trace) -> None:
    """Change a trace in place, for a compiler that draws masks again and fuses all but products and attention."""
    for call in trace.calls:
        for operator in call.operators:
            if operator.kind in ("other", "random"):
                operator.seconds *= _FUSED_SHARE
        for result in call.results.values():
            if result.packed_bytes or call.operators[result.operator].kind == "random":
                result.packed_bytes, result.is_keepable = 0, False
            elif result.is_output:  # the compiler, unaware that the next block holds it, would store a mask beside it
                result.is_keepable = False
    # No region runs in Python.
    trace.host = HostCosts._make([*trace.host[:2], *[0.0] * (len(trace.host) - 3), trace.host.is_queued])
