"""Leases, admission, placement, eviction and the ledger."""
