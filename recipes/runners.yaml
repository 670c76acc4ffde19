# The machines that the recipes name. Set the memory to yours: DRAM budgets are shares of it.
labels:
  cpu:
    - localhost
  cluster:h100:
    - localhost
  cluster:8xh200:
    - localhost
  cluster:8x288gb:
    - localhost
hardware:
  cluster:h100:
    available-cpu-dram-mib: 131_072
    gpus-per-node: 1
  # The memory of InferenceX's cluster:h200-dgxc.
  cluster:8xh200:
    available-cpu-dram-mib: 1_471_356
    gpus-per-node: 8
  # Eight GPUs of 288 GB, with the memory of InferenceX's cluster:mi355x-amds.
  cluster:8x288gb:
    available-cpu-dram-mib: 3_095_781
    gpus-per-node: 8
