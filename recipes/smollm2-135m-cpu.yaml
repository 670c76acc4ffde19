# SmolLM2-135M-Instruct on a laptop's CPU, from recipe to report in under five minutes.
smollm2-bf16-cpu-kaon:
  image: kaon:0.1.0
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  model-prefix: smollm2
  precision: bf16
  framework: kaon
  runner: cpu
  multinode: false
  kaon:
    server:
      --device: cpu
      --no-enable-prefix-caching: true
      --max-num-seqs: "{conc}"
      # Room for the eval's prompts, which are longer than the load's.
      --max-model-len: 768
    load:
      prompts-per-client: 3
      warmups-per-client: 1
    # This model solves almost none of GSM8K, where a broken server would score as well. So the gate asks
    # questions that it can answer: each asks for the number that it states. That catches a server which
    # garbles text, and says nothing about reasoning.
    eval:
      at: [4]
      data: data/reading.jsonl
      shots-data: data/reading-shots.jsonl
      shots: 2
      threshold: 0.9
  scenarios:
    fixed-seq-len:
    - isl: 64
      osl: 64
      search-space:
      - {tp: 1, conc-list: [1, 2, 3, 4, 8, 16]}
