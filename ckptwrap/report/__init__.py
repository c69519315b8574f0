"""Figures of plans and profiles."""
