# One process for each visible GPU of this machine.
trainer:
  accelerator: gpu
  devices: auto
  num_nodes: 1
  strategy: ddp
