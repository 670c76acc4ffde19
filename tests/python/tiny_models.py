"""Small configs of each family, with the real head sizes and awkward widths."""

import torch
from make_checkpoint import EXPERT_FORMATS, in_format, random_tensors, write_checkpoint
from published_tensors import stack_experts, unstack_experts
from stored_formats import quantise

VOCAB = 1000

COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 192,
    "intermediate_size": 328,
    "num_hidden_layers": 2,
    "max_position_embeddings": 1024,
    "eos_token_id": VOCAB - 1,
    "bos_token_id": None,
}

HYBRID_TEXT = COMMON | {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "full_attention"],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}

HYBRID = {
    "model_type": "qwen3_5",
    "text_config": HYBRID_TEXT,
    "vision_config": {
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 2,
        "out_hidden_size": 192,
    },
    "tie_word_embeddings": True,
}

QWEN3 = COMMON | {
    "model_type": "qwen3",
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}

LLAMA = COMMON | {
    "model_type": "llama",
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "rms_norm_eps": 1e-5,
}

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}

DENSE_CONFIGS = {
    "qwen3_5": HYBRID,
    "qwen3_5-untied": HYBRID | {"tie_word_embeddings": False},
    "qwen3_5-text": HYBRID_TEXT | {"tie_word_embeddings": False},
    "qwen3": QWEN3,
    "qwen3-yarn": QWEN3 | {"rope_scaling": YARN, "tie_word_embeddings": False},
    "llama": LLAMA,
    "llama-llama3": LLAMA | {"rope_scaling": LLAMA3, "num_attention_heads": 8, "num_key_value_heads": 2},
    "llama-yarn": LLAMA | {"rope_scaling": YARN, "tie_word_embeddings": True},
}

QWEN_MOE_TEXT = {key: value for key, value in HYBRID_TEXT.items() if key != "intermediate_size"} | {
    "model_type": "qwen3_5_moe_text",
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 160,
    "shared_expert_intermediate_size": 96,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}

LATENT = COMMON | {
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
    "topk_group": 1,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "pad_token_id": None,
    "tie_word_embeddings": False,
}

KDA = {"num_heads": 3, "head_dim": 128, "short_conv_kernel_size": 4}

KIMI_LINEAR = {key: value for key, value in LATENT.items() if key != "max_position_embeddings"} | {
    "model_type": "kimi_linear",
    "model_max_length": 1024,
    "num_hidden_layers": 4,
    "linear_attn_config": KDA | {"kda_layers": [1, 3], "full_attn_layers": [2, 4]},
    "q_lora_rank": None,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "mla_use_nope": True,
    "num_experts": 7,
    "num_experts_per_token": 3,
    "num_shared_experts": 1,
    "num_expert_group": 1,
    "use_grouped_topk": True,
    "moe_intermediate_size": 160,
    "moe_renormalize": True,
    "moe_router_activation_func": "sigmoid",
    "routed_scaling_factor": 2.446,
    "num_nextn_predict_layers": 0,
}

# The bounds of SiTU are low enough for random weights to reach.
KIMI_K3_TEXT = {key: value for key, value in KIMI_LINEAR.items() if key != "model_max_length"} | {
    "max_position_embeddings": 1024,
    "num_hidden_layers": 5,
    "linear_attn_config": KDA
    | {
        "kda_layers": [1, 2, 4],
        "full_attn_layers": [3, 5],
        "gate_lower_bound": -5.0,
        "use_full_rank_gate": True,
    },
    "attn_res_block_size": 2,
    "hidden_act": "situ",
    "activation_situ_beta": 1.5,
    "activation_situ_linear_beta": 2.5,
    "q_lora_rank": 160,
    "mla_use_output_gate": True,
    "routed_expert_hidden_size": 160,
    "latent_moe_use_norm": True,
    "moe_intermediate_size": 96,
    "num_shared_experts": 2,
    "routed_scaling_factor": 1.0,
    "topk_method": "noaux_tc",
}

GLM = LATENT | {
    "model_type": "glm_moe_dsa",
    "num_hidden_layers": 4,
    "indexer_types": ["full", "shared", "full", "shared"],
    "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
    "q_lora_rank": 160,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "rope_interleave": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 8e6},
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 24,
    "indexer_rope_interleave": True,
    "index_share_for_mtp_iteration": True,
    "n_routed_experts": 7,
    "num_experts_per_tok": 3,
    "n_shared_experts": 1,
    "n_group": 1,
    "moe_intermediate_size": 160,
    "norm_topk_prob": True,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1,
}

EXPERT_CONFIGS = {
    "qwen3_5_moe": HYBRID
    | {"model_type": "qwen3_5_moe", "text_config": QWEN_MOE_TEXT, "tie_word_embeddings": False},
    "qwen3_5_moe-text": QWEN_MOE_TEXT,
    "kimi_linear": KIMI_LINEAR,
    "kimi_k3": {
        "model_type": "kimi_k3",
        "text_config": KIMI_K3_TEXT,
        "eos_token_id": VOCAB - 1,
        "tie_word_embeddings": False,
    },
    "glm_moe_dsa": GLM,
}

# Layers 5 to 7 run on tails. The bound of the experts' unit is low enough for random weights to reach.
DEEPSEEK_TEXT = {
    "model_type": "deepseek_v41_text",
    "vocab_size": VOCAB,
    "hidden_size": 96,
    "num_hidden_layers": 8,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-20,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "head_dim": 96,
    "qk_rope_head_dim": 32,
    "q_lora_rank": 64,
    "o_groups": 4,
    "o_lora_rank": 32,
    "sliding_window": 7,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": YARN | {"beta_fast": 32, "beta_slow": 1},
    "compress_ratios": [0, 2, 2, 2, 1, 1, 1, 1, 0, 0],
    "kv_source_layer_ids": [1, 3, 4],
    "index_source_layer_ids": [1, 3, 4, 6],
    "index_n_heads": 20,
    "index_head_dim": 64,
    "index_topk": 11,
    "candidate_source_layer_id": 4,
    "candidate_topk_blocks": 3,
    "candidate_block_size": 8,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_shared_experts": 1,
    "moe_intermediate_size": 128,
    "hidden_act": "silu",
    "swiglu_limit": 1.5,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "engram_layer_ids": [1, 3],
    "engram_num_embeddings": [384, 552],
    "engram_max_ngram_size": 4,
    "engram_vocab_size": 50,
    "engram_n_heads": 2,
    "engram_head_dim": 32,
    "engram_pad_token_id": 2,
    "engram_compressed_vocab_size": 875,  # of write_tokenizer's tokens
    "num_nextn_predict_layers": 2,
    "dspark_block_size": 5,
    "dspark_noise_token_id": VOCAB - 2,
    "dspark_target_layer_ids": [5, 6, 7],
    "dspark_markov_rank": 32,
    "dspark_n_routed_experts": 4,
    "dspark_num_experts_per_tok": 2,
}

# It is not among EXPERT_CONFIGS, whose tests need transformers or a GPU.
DEEPSEEK = {"model_type": "deepseek_v41", "text_config": DEEPSEEK_TEXT, "eos_token_id": VOCAB - 1}
# With the published heads, which the GPU's kernels need.
DEEPSEEK_FOR_GPU = DEEPSEEK | {
    "text_config": DEEPSEEK_TEXT
    | {"hidden_size": 384, "head_dim": 512, "qk_rope_head_dim": 64, "q_lora_rank": 128, "o_lora_rank": 128}
    | {"num_attention_heads": 16, "o_groups": 2, "index_n_heads": 32, "index_head_dim": 128}
    | {"sliding_window": 16, "index_topk": 40, "candidate_topk_blocks": 9, "engram_head_dim": 64}
}

CONFIGS = DENSE_CONFIGS | EXPERT_CONFIGS | {"deepseek_v41": DEEPSEEK}
FAMILIES_WITH_EXPERTS = [name for name in EXPERT_CONFIGS if not name.endswith("-text")]

WIDTHS = {"hidden_size", "intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"}
WIDTHS |= {"q_lora_rank", "routed_expert_hidden_size"}


def in_whole_bands(config):
    """Widths of whole FP8 blocks, as published models have. The GPU widens FP8 matrices of others."""
    if "text_config" in config:
        return config | {"text_config": in_whole_bands(config["text_config"])}
    return config | {key: -(-config[key] // 128) * 128 for key in WIDTHS if config.get(key)}


def swap_expert_layouts(tensors):
    head = {name: tensor for name, tensor in tensors.items() if name.startswith("mtp.")}
    body = {name: tensor for name, tensor in tensors.items() if name not in head}
    return unstack_experts(body) | stack_experts(head)


def write_tiny(folder, name, stored="bf16", whole_bands=False):
    """Writes a checkpoint, and returns its config and tensors. Only experts can be "mxfp4"."""
    config = (CONFIGS | {"deepseek_v41-gpu": DEEPSEEK_FOR_GPU})[name]
    config = in_whole_bands(config) if whole_bands else config
    tensors = random_tensors(config, EXPERT_FORMATS[stored])
    if name == "qwen3_5_moe-text":
        tensors = swap_expert_layouts(tensors)
    if stored == "fp8" and not name.startswith(("qwen3_5", "deepseek")):
        tensors = quantise(tensors, torch.float32)
    else:
        tensors = in_format(tensors, config, stored)
    write_checkpoint(folder, config, tensors)
    return config, tensors
