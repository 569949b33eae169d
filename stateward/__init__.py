"""Stateward keeps LiveMem conversations' states across tiers, workers and restarts."""
