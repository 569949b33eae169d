"""`stateward loadtest`: open-loop load on a real cluster."""
