"""What ``nanwatch parity`` puts into each process of a command, to steer its first steps and to record them."""
