"""Faults on a real cluster under load, with every reply checked."""
