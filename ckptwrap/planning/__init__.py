"""Chooses, for a memory budget, what each block keeps and replays: trace, footprints, candidates, solver, check."""
