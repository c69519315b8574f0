"""Measures training steps: trial steps that leave no trace, the memory meter, the trace, and `verify`."""
