# Every GPU of several machines. Start it on each node, with torchrun or srun (see docs/commands.md).
trainer:
  accelerator: gpu
  devices: auto  # on each node; must match the launcher's processes per node
  num_nodes: 2  # or pass --trainer.num_nodes
  strategy: ddp
