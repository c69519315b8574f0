"""Chooses, for a memory budget, what each block keeps and replays: trace, footprints, menu, solver, check."""
