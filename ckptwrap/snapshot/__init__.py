"""Captures what a forward can see, and rewinds it for a replay: modules, arguments, generators and settings."""
