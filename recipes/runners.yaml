# The machines that the recipes name. Set the memory to yours: DRAM budgets are shares of it.
labels:
  cpu:
    - localhost
  cluster:h100:
    - localhost
hardware:
  cluster:h100:
    available-cpu-dram-mib: 131_072
    gpus-per-node: 1
