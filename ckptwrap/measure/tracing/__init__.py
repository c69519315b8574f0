"""Records a step as a `Trace`: its operators, what autograd saves, and memory over time."""
