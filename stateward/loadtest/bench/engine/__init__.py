"""`stateward bench engine` and `stateward bench history`: the engine alone, with no cluster."""
