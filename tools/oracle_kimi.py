"""Kimi's checkpoints in transformers' `kimi_linear`, and the blocks that Kimi-K3 adds to it.

transformers has no K3. Its recurrence, router, norms and attention are used as they are, and the rest is
held to the logits of Moonshot's own code by tests/python/test_kimi_k3.py.
"""

import re
from typing import Any

import torch
from model_configs import Config, Tensors, empty_model
from published_tensors import KIMI_EXPERT_NAMES, MLP_NAMES
from torch import nn
from torch.nn.functional import linear
from transformers.models.kimi_linear.modeling_kimi_linear import KimiLinearRMSNorm


def module_name(name: str) -> str:
    name = name.removeprefix("language_model.").replace(".block_sparse_moe.", ".mlp.")
    for short, long in zip(KIMI_EXPERT_NAMES, MLP_NAMES, strict=True):
        name = name.replace(f".{short}.", f".{long}.")
    return re.sub(r"self_attn\.(f_[ab]_proj|dt_bias|A_log)", r"self_attn.forget_gate.\1", name)


def module_weights(tensors: Tensors, text: Config) -> Tensors:
    weights = {module_name(name): tensor for name, tensor in tensors.items()}
    n_heads = text["linear_attn_config"]["num_heads"]
    for name in list(weights):
        if name.endswith("A_log"):
            weights[name] = weights[name].flatten()[:n_heads].view(1, 1, -1, 1)
        elif name.endswith("q_conv1d.weight"):
            prefix = name.removesuffix("q_conv1d.weight")
            parts = [weights.pop(f"{prefix}{which}_conv1d.weight") for which in "qkv"]
            weights[prefix + "conv1d.weight"] = torch.cat(parts)
    return weights


def situ(gate: torch.Tensor, up: torch.Tensor, text: Config) -> torch.Tensor:
    a, b = gate.float(), up.float()
    gate_bound: float = text["activation_situ_beta"]
    up_bound: float = text["activation_situ_linear_beta"]
    return (gate_bound * (a / gate_bound).tanh() * a.sigmoid() * up_bound * (b / up_bound).tanh()).to(
        gate.dtype
    )


def use_situ(mlp: Any, text: Config) -> None:
    mlp.forward = lambda x: mlp.down_proj(situ(mlp.gate_proj(x), mlp.up_proj(x), text))


def use_latent_experts(moe: Any, text: Config) -> None:
    hidden, latent, inner = (
        text["hidden_size"],
        text["routed_expert_hidden_size"],
        text["moe_intermediate_size"],
    )
    experts = moe.experts
    experts.gate_up_proj = nn.Parameter(torch.empty(text["num_experts"], 2 * inner, latent))
    experts.down_proj = nn.Parameter(torch.empty(text["num_experts"], latent, inner))
    moe.routed_expert_down_proj = nn.Linear(hidden, latent, bias=False)
    moe.routed_expert_norm = KimiLinearRMSNorm(latent, text["rms_norm_eps"])
    moe.routed_expert_up_proj = nn.Linear(latent, hidden, bias=False)

    def run_experts(z: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        total = torch.zeros_like(z, dtype=torch.float32)
        for expert in sorted(set(chosen.flatten().tolist())):
            rows, places = torch.where(chosen == expert)
            gate, up = linear(z[rows], experts.gate_up_proj[expert]).chunk(2, -1)
            total[rows] += (
                linear(situ(gate, up, text), experts.down_proj[expert]) * shares[rows, places, None]
            )
        return total.to(z.dtype)

    def forward(u: torch.Tensor) -> Any:
        _, shares, chosen = moe.gate(u)
        routed = experts(moe.routed_expert_down_proj(u[0]), chosen, shares)
        return moe.routed_expert_up_proj(moe.routed_expert_norm(routed)) + moe.shared_experts(u)

    experts.forward, moe.forward = run_experts, forward
    use_situ(moe.shared_experts, text)


def bound_decay(gate: Any, floor: float) -> None:
    def forward(u: torch.Tensor) -> Any:
        f = gate.f_b_proj(gate.f_a_proj(u)).float() + gate.dt_bias.float()
        return floor * (gate.A_log.float().exp() * f.unflatten(-1, (gate.num_heads, -1))).sigmoid()

    gate.forward = forward


def use_full_rank_gate(mixer: Any) -> None:
    mixer.g_proj = nn.Linear(mixer.hidden_size, mixer.qkv_dim, bias=False)
    del mixer.g_a_proj, mixer.g_b_proj
    mixer.g_a_proj, mixer.g_b_proj = (lambda u: u), (lambda u: mixer.g_proj(u))


def gate_output(attention: Any) -> None:
    attention.g_proj = nn.Linear(attention.hidden_size, attention.o_proj.in_features, bias=False)
    gates = []
    attention.kv_a_proj_with_mqa.register_forward_pre_hook(lambda _, u: gates.append(attention.g_proj(*u)))
    attention.o_proj.register_forward_pre_hook(lambda _, heads: heads[0] * gates.pop().sigmoid())


def add_mix(owner: Any, site: str, text: Config) -> None:
    owner.add_module(site + "_res_norm", KimiLinearRMSNorm(text["hidden_size"], text["rms_norm_eps"]))
    owner.add_module(site + "_res_proj", nn.Linear(text["hidden_size"], 1, bias=False))


def mix(owner: Any, site: str, bank: list[torch.Tensor], running: torch.Tensor) -> torch.Tensor:
    candidates = torch.stack([*bank, running]).float()
    normed = owner.get_submodule(site + "_res_norm")(candidates)
    scores = linear(normed, owner.get_submodule(site + "_res_proj").weight.float())
    return (scores.softmax(0) * candidates).sum(0).to(running.dtype)


def k3_hidden(trunk: Any, ids: torch.Tensor, block_size: int) -> Any:
    running = trunk.embed_tokens(ids)
    bank: list[torch.Tensor] = []
    for i, layer in enumerate(trunk.layers):
        x = mix(layer, "self_attention", bank, running)
        if i % block_size == 0:
            bank.append(running)
            running = torch.zeros_like(running)
        # Without a mask, transformers' attention is causal.
        attended = layer.self_attn(layer.input_layernorm(x), attention_mask=None)
        running = running + (attended[0] if layer.block_type == "full_attention" else attended)
        running = running + layer.mlp(layer.post_attention_layernorm(mix(layer, "mlp", bank, running)))
    return trunk.norm(mix(trunk, "output_attn", bank, running))


def empty_k3(text: Config) -> Any:
    # The convolution would take its activation from hidden_act.
    model = empty_model(text | {"hidden_act": "silu", "attn_implementation": "sdpa"})
    with torch.device("meta"):
        add_mix(model.model, "output_attn", text)
        for i, layer in enumerate(model.model.layers):
            add_mix(layer, "self_attention", text)
            add_mix(layer, "mlp", text)
            (use_situ if i < text["first_k_dense_replace"] else use_latent_experts)(layer.mlp, text)
            if layer.block_type == "full_attention":
                gate_output(layer.self_attn)
            else:
                bound_decay(layer.self_attn.forget_gate, text["linear_attn_config"]["gate_lower_bound"])
                use_full_rank_gate(layer.self_attn)
    return model
