"""Observing a training step without changing it, and holding its update until it has been judged."""
