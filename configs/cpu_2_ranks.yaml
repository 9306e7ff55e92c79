# Two processes on the CPU, over gloo: a real multi-rank run on any machine.
trainer:
  accelerator: cpu
  devices: 2
  num_nodes: 1
  strategy: ddp
