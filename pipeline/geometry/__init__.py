"""Grids, axes, sliding windows and connected components."""
