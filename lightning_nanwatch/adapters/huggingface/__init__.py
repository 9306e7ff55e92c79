"""What Accelerate and the Trainer of transformers need on top of the adapter for a plain loop. Neither is imported."""
