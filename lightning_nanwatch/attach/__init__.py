"""``nanwatch run``: how the pack gets into the processes of a command, and finds their training with no edit."""
