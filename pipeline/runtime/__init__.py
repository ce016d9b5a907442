"""Devices, processes and console output."""
