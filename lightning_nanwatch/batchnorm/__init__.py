"""BatchNorm statistics that are taken over the batches of all ranks."""
