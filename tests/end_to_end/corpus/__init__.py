"""Valid but awkward programs. Each must end in the same way with the pack as without it, and draw no warning."""
