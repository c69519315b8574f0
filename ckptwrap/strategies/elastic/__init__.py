"""A share of checkpointed blocks that follows each batch's size."""
