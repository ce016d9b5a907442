"""The parts of ``inference.json`` and ``evaluate.json``."""
