# DeepSeek-V4.1-Flash with its own DSpark draft under agent traces, after ATOM's entry in InferenceX.
dsv41flash-fp4-kaon-agentic-dspark:
  image: kaon:0.1.0
  model: deepseek-ai/DeepSeek-V4.1-Flash
  model-prefix: dsv41flash
  precision: fp4
  framework: kaon
  runner: cluster:8x288gb
  multinode: false
  kaon:
    not-run: it needs two or four GPUs of 288 GB
    server:
      --device: cuda
      # As ATOM is launched. These three have no effect here: the model fixes its caches' formats, and a page
      # has 64 tokens.
      --kv_cache_dtype: bf16
      --index-cache-dtype: fp8
      --block-size: 16
      --max-num-seqs: 128
      --max-num-batched-tokens: 16_384
      --state-checkpoint-interval-tokens: 8192
    speculation:
      method: dspark
      k: 5
      draft-sampling: probabilistic-block
    agentic:
      # A folder of weka traces. None are shipped.
      traces: traces
      duration: 3600
      warmup-requests-per-lane: 5
  scenarios:
    agentic-coding:
    - search-space:
      - {tp: 2, spec-decoding: draft_model, kv-offloading: none, conc-list: [1, 2, 8, 16, 32, 64]}
      - {tp: 4, spec-decoding: draft_model, kv-offloading: none, conc-list: [2, 8, 16, 32, 64]}
