"""Benchmarks, load, simulation and chaos."""
