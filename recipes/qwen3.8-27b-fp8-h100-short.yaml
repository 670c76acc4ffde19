# The shape of qwen3.8-27b-fp8-h100.yaml with random weights and short loads, to try the harness in minutes.
# Of the two models, only the configs, the tokenizer and the template are read.
qwen3.827b-fp8-h100-kaon-mtp-short:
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
      --load-format: dummy
    speculation:
      method: mtp
      k: 3
      draft-model: Qwen/Qwen3.8-27B
      thinking: on
      acceptance: forced
  scenarios:
    fixed-seq-len:
    - isl: 1024
      osl: 1024
      kaon:
        server:
          --no-enable-prefix-caching: true
          --max-num-seqs: "{conc}"
        load:
          prompts-per-client: 2
          warmups-per-client: 0
        eval:
          # With random weights this records the gate as not applicable.
          at: highest
      search-space:
      - {tp: 1, spec-decoding: mtp, conc-list: [1, 4, 16, 32, 64]}
    agentic-coding:
    - dram-utilization: 0.125
      kaon:
        agentic:
          # A folder of weka traces, such as traces/ of github.com/callanjfox/kv-cache-tester. None are shipped.
          traces: traces
          duration: 40
          warmup-requests-per-lane: 1
          max-context-length: 65_536
          time-scale: 0.05
        waivers:
          results: the replay lasts 40 s with shortened pauses, and a valid one lasts at least 900 s
          coverage: one agentic point shows that the replay works, and is not a curve
      search-space:
      - {tp: 1, spec-decoding: mtp, kv-offloading: dram, kv-offload-backend: {name: kaon}, conc-list: [8]}
