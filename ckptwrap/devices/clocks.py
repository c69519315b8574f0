"""The clocks of a host and of the streams that it queues work on. Plain numbers, without torch."""

WAIT_SECONDS = 15e-6  # for a value to reach the host once its stream has finished

# One call: the host's seconds, its kernels' seconds, and how often the host then waits for them.
Launch = tuple[float, float, int]


class Stream:
    """A queue of work. `seconds` is the time at which all of it will be done."""

    seconds = 0.0


class Clocks:
    """The host's clock and the compute stream's. If work is not queued, as on a CPU, the host waits for each kernel."""

    def __init__(self, is_queued: bool) -> None:
        self.is_queued, self.host_seconds, self.compute = is_queued, 0.0, Stream()

    def run(self, host_seconds: float, kernel_seconds: float = 0.0, waits: int = 0) -> None:
        self.host_seconds += host_seconds
        if kernel_seconds:
            self.enqueue(self.compute, kernel_seconds)
        if waits and self.is_queued:
            self.host_seconds = self.finished_seconds + waits * WAIT_SECONDS

    def enqueue(self, stream: Stream, seconds: float) -> None:
        stream.seconds = max(stream.seconds, self.host_seconds) + seconds
        if not self.is_queued:
            self.host_seconds = stream.seconds

    @property
    def finished_seconds(self) -> float:
        return max(self.host_seconds, self.compute.seconds)


def elapsed_seconds(launches: list[Launch], is_queued: bool, head_start: float = 0.0) -> float:
    """How long these calls take on an idle device, if the host begins `head_start` seconds early."""
    clocks = Clocks(is_queued)
    clocks.host_seconds = -head_start
    for launch in launches:
        clocks.run(*launch)
    return clocks.finished_seconds


def occupied_seconds(launches: list[Launch]) -> float:
    """How long these calls occupy an accelerator that still has a backlog when they begin.

    That is their kernels' time, plus the time for which it idles after each wait, until the host is ahead again.
    """
    return elapsed_seconds(launches, True, head_start=sum(host_seconds for host_seconds, _, _ in launches))
