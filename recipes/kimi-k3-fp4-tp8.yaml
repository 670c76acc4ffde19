# Kimi-K3 with its DSpark draft under agent traces, after ATOM's entry in InferenceX.
kimik3-fp4-tp8-kaon-agentic-dspark:
  image: kaon:0.1.0
  model: moonshotai/Kimi-K3
  model-prefix: kimik3
  precision: fp4
  framework: kaon
  runner: cluster:8x288gb
  multinode: false
  kaon:
    not-run: it needs eight GPUs of 288 GB
    server:
      --device: cuda
      --kv-cache-dtype: fp8
      --max-num-seqs: "{conc*2}"
      --online_quant_config:
        global_quant_config: ptpc_fp8
        exclude_layer:
        - lm_head
        - model.embed_tokens
        - "*self_attn.[qkv]_conv1d*"
        - "*block_sparse_moe.experts*"
        - "*block_sparse_moe.routed_expert_*"
        - "*vision_tower*"
        - "*mm_projector*"
        # The draft's, which must keep its precision.
        - layers
    speculation:
      method: dspark
      k: 2
      draft-model: Inferact/Kimi-K3-DSpark
      draft-variant: kimi-k3-dspark
      draft-sampling: probabilistic-block
    agentic:
      # A folder of weka traces. None are shipped.
      traces: traces
    waivers:
      coverage: these are the four points of the published recipe
  scenarios:
    agentic-coding:
    # 257 GB of the node, which is 32 GB a rank.
    - dram-utilization: 0.086
      search-space:
      - {tp: 8, spec-decoding: draft_model, kv-offloading: none, conc-list: [1], kaon: {speculation: {k: 6}}}
      - {tp: 8, spec-decoding: draft_model, kv-offloading: none, conc-list: [4]}
      - {tp: 8, spec-decoding: draft_model, kv-offloading: dram, kv-offload-backend: {name: kaon}, conc-list: [8, 10]}
