"""The messages that the gateway, the scheduler and workers exchange."""
