"""How the ranks reach each other: the all-reduce of each step, the store, heartbeats and shutdown."""
