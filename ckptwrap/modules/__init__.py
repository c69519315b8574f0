"""Works on a model's modules: routes their `forward` through a behaviour, and finds and names its blocks."""
