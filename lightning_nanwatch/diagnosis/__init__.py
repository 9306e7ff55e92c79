"""Finding out why, after a failure: replay, op tracer, sample search, verdict and parity."""
