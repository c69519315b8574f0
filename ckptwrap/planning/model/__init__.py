"""The planner's model of a step's memory and time, and its solver. Plain numbers, without torch."""
