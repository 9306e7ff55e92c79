"""The adapter for a training loop that the user has written, in plain PyTorch or with Fabric."""
