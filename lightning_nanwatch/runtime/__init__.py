"""What a run shares. Collectives and private torch or Lightning names are wrapped here and used nowhere else."""
