"""Masks and structure sets of every format, as arrays with named classes."""
