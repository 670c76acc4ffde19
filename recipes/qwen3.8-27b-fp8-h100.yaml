# Qwen3.8-27B-FP8 on one H100, drafting with the BF16 head of the publisher's BF16 checkpoint.
qwen3.827b-fp8-h100-kaon-mtp:
  image: kaon:0.1.0
  model: Qwen/Qwen3.8-27B-FP8
  model-prefix: qwen3.827b
  precision: fp8
  framework: kaon
  runner: cluster:h100
  multinode: false
  kaon:
    server:
      --device: cuda
    speculation:
      method: mtp
      k: 3
      draft-model: Qwen/Qwen3.8-27B
      thinking: on
      # InferenceX forces this model's fixed-length runs too.
      acceptance: forced
  scenarios:
    fixed-seq-len:
    - isl: 1024
      osl: 1024
      kaon: &fixed
        server:
          # Warm-ups repeat the first prompt, which a cache would answer for nothing.
          --no-enable-prefix-caching: true
          --max-num-seqs: "{conc}"
      search-space:
      - {tp: 1, spec-decoding: mtp, conc-start: 1, conc-end: 128}
    - isl: 8192
      osl: 1024
      kaon: *fixed
      search-space:
      - {tp: 1, spec-decoding: mtp, conc-start: 1, conc-end: 128}
    agentic-coding:
    - dram-utilization: 0.6
      kaon:
        server:
          --max-model-len: 262_144
        agentic:
          # A folder of weka traces, such as traces/ of github.com/callanjfox/kv-cache-tester. None are shipped.
          traces: traces
          # As in AgentX's 256k corpus. The rest of the context is for the chat template.
          max-context-length: 256_000
      search-space:
      - {tp: 1, spec-decoding: mtp, kv-offloading: none, conc-list: [1, 2, 4, 6, 8, 12]}
      - tp: 1
        spec-decoding: mtp
        kv-offloading: dram
        kv-offload-backend: {name: kaon}
        conc-list: [4, 8, 12, 16, 24]
        kaon:
          server:
            --kv-offloading-size: "{dram-gib}"
