# deepseek-v4.1-flash-fp4-tp2-tp4.yaml cut to one H100: six layers and the draft at their real widths, with random
# weights. All six have a window and all 384 experts. Beside those, each is of another kind:
#   0  nothing more                         3  reads layer 2's rows and selection
#   1  Engram                               4  makes a row of each token, and the candidates
#   2  pools two tokens into each row       5  selects among layer 4's candidates
dsv41flash-fp4-h100-kaon-agentic-dspark-slice:
  image: kaon:0.1.0
  model: deepseek-ai/DeepSeek-V4.1-Flash
  model-prefix: dsv41flash
  precision: fp4
  framework: kaon
  runner: cluster:h100
  multinode: false
  kaon:
    not-run: no point has been measured for its whole duration
    server:
      --device: cuda
      --load-format: dummy
      --hf-overrides:
        text_config:
          num_hidden_layers: 6
          # The last three are the draft's.
          compress_ratios: [0, 0, 2, 2, 1, 1, 0, 0, 0]
          kv_source_layer_ids: [2, 4]
          index_source_layer_ids: [2, 4, 5]
          candidate_source_layer_id: 4
          dspark_target_layer_ids: [3, 4, 5]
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
    waivers:
      model-work: a slice of 6 of the 40 layers, whose figures are not the model's
  scenarios:
    agentic-coding:
    - search-space:
      - {tp: 1, spec-decoding: draft_model, kv-offloading: none, conc-list: [1, 2, 8, 16, 32, 64]}
