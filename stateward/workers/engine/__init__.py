"""Continuous batching over the device tier's slots."""
