"""Rerunning a failed step to find its line, its sample and its cause."""
