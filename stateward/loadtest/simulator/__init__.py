"""The real gateway, scheduler, workers and tiers on a virtual clock, under seeded faults."""
