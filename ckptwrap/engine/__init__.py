"""One checkpointed call: drop what autograd saves in forward, and bring it back in backward with the same bits."""
