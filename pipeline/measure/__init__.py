"""Measurements of masks: `lesions` for volumes, `vessels` for photos."""
