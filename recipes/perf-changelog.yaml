- config-keys:
    - kimik3-fp4-tp8-kaon-agentic-dspark
  description:
    - "Add Kimi-K3 at TP8, not run: concurrency 1 and 4 on the GPU cache, and concurrency 8 and 10 with the DRAM tier."
    - "Set dram-utilization 0.086, which is 32 GB per rank."
    - "Draft with DSpark: k=6 at golden AL 3.75 for a single client, and k=2 at golden AL 2.51 for the others."
  pr-link: XXX

- config-keys:
    - kimik3-fp4-h100-kaon-agentic-dspark-slice
  description:
    - "Add a slice of Kimi-K3 at TP1 with random weights, not run: concurrency 1, 4, 8 and 10."
    - "Set dram-utilization 0.235, which is 32 GB per rank."
    - "Draft with DSpark: k=6 at golden AL 3.75 for a single client, and k=2 at golden AL 2.51 for the others."
  pr-link: XXX

- config-keys:
    - glm5.2-fp8-h200-kaon-agentic-mtp
  description:
    - "Add GLM-5.2-FP8 at TP8, not run: concurrency 1, 2 and 4 on the GPU cache, and concurrency 2, 4, 8 and 10 with the DRAM tier."
    - "Draft with MTP3 at golden AL 2.99, and set dram-utilization 0.6."
  pr-link: XXX

- config-keys:
    - glm5.2-fp8-h100-kaon-agentic-mtp-slice
  description:
    - "Add a slice of GLM-5.2-FP8 at TP1 with random weights, not run: concurrency 1, 2, 4, 8 and 10."
    - "Draft with MTP3 at golden AL 2.99, and set dram-utilization 0.6."
  pr-link: XXX
