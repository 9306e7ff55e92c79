"""How the ranks reach each other: the exchange of each step, the store, heartbeats and shutdown."""
