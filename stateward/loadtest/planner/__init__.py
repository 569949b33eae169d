"""`stateward simulate`: the production policies on a trace."""
