"""The `ckptwrap` command."""
