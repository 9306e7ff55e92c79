"""The adapter for a training loop that the user has written. ``guard`` and ``nanwatch run`` share it."""
