"""fairscale's import paths: `fairscale.nn` becomes `ckptwrap.nn`."""

from ckptwrap.nn.checkpoint import checkpoint_wrapper

__all__ = ["checkpoint_wrapper"]
