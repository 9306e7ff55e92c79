"""Names the rank, the line and the sample behind an exception in the user's code."""
