"""The errors that ckptwrap raises."""


class CheckpointError(RuntimeError):
    """Checkpointing cannot give the unwrapped model's result. The message names the cause and the remedy."""


class ReplayError(CheckpointError):
    """A replay differs from its forward, or something that it needs was changed in place."""


class OffloadError(CheckpointError):
    """A tensor could not be moved to its tier or back."""


class PlanError(CheckpointError, ValueError):
    """A saved plan is damaged, too large, too new, or made for another model."""


class BudgetError(CheckpointError):
    """No plan fits the budget. `floor_bytes` is the lowest peak that one reaches."""

    def __init__(self, message: str, floor_bytes: int = 0) -> None:
        super().__init__(message)
        self.floor_bytes = floor_bytes


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether a device or the host could not allocate. Only CUDA's allocator has an error type for that."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _OUT_OF_MEMORY)


_OUT_OF_MEMORY = ("out of memory", "DefaultCPUAllocator", "CUBLAS_STATUS_ALLOC_FAILED")
