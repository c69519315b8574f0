"""`autofit` and `status`: a plan for each call of the user's own loop, from what its steps have shown."""
