"""The loops, races and tests that need a GPU: `make gpu`."""
