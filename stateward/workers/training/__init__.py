"""Supervised training of the memory branch, on the layers and turnover rule that serving uses."""
