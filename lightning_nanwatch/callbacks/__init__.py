"""The public callbacks, and the session through which they share one exchange."""
