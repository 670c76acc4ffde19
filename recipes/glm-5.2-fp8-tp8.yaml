# GLM-5.2-FP8 with its own MTP head under agent traces, at the concurrencies of ATOM's entry in InferenceX.
glm5.2-fp8-h200-kaon-agentic-mtp:
  image: kaon:0.1.0
  model: zai-org/GLM-5.2-FP8
  model-prefix: glm5.2
  precision: fp8
  framework: kaon
  runner: cluster:8xh200
  multinode: false
  kaon:
    not-run: it needs eight H200s
    server:
      --device: cuda
      --kv-cache-dtype: fp8
      --index-cache-dtype: fp8
      # Every rank holds the whole cache, and a million tokens do not fit beside its share of the weights.
      --max-model-len: 262_144
      --max-num-seqs: "{conc*2}"
      --max-num-batched-tokens: 16_384
    speculation: {k: 3}
    agentic:
      # A folder of weka traces. None are shipped.
      traces: traces
      max-context-length: 256_000
  scenarios:
    agentic-coding:
    - dram-utilization: 0.6
      search-space:
      - {tp: 8, spec-decoding: mtp, kv-offloading: none, conc-list: [1, 2, 4]}
      - {tp: 8, spec-decoding: mtp, kv-offloading: dram, kv-offload-backend: {name: kaon}, conc-list: [2, 4, 8, 10]}
