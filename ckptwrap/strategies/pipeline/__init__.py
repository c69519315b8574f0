"""A count of checkpointed layers for each pipeline stage."""
