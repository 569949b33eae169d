"""The cluster on Ray: Serve deployments for gateway and workers, and the scheduler's actor."""
