"""Names the parameters for whose gradients DDP waits in vain, and says why they got none."""
