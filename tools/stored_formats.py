"""Block FP8 and MXFP4 as published checkpoints store them, and the way back."""

import re
from collections.abc import Collection

import torch
from model_configs import Config, Tensors, is_glm, is_kimi
from published_tensors import mtp_prefix, unstack_experts

FP8_BLOCK = 128
FP8_MAX = 448.0
SCALE_SUFFIX = "_scale_inv"
QUANTISED = re.compile(
    r"layers\.\d+\.(?!.*(res_proj|eh_proj|weights_proj|\.(b|[fg]_[ab])_proj))"
    r".*(_proj|in_proj_qkv|in_proj_z|_with_mqa|\.wq_b|\.wk|\.w[123])\.weight$"
)

MX_BLOCK = 32
MX_BIAS = 127
MX_SCALE_SUFFIX = "_scale"
FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)

FP8_CONFIG: Config = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [FP8_BLOCK, FP8_BLOCK],
}
COMPRESSED_TENSORS_CONFIG: Config = {
    "quant_method": "compressed-tensors",
    "format": "mxfp4-pack-quantized",
    "quantization_status": "compressed",
    "config_groups": {
        "group_0": {
            "format": "mxfp4-pack-quantized",
            "targets": ["Linear"],
            "input_activations": None,
            "weights": {
                "type": "float",
                "num_bits": 4,
                "strategy": "group",
                "group_size": MX_BLOCK,
                "symmetric": True,
                "scale_dtype": "torch.uint8",
            },
        }
    },
}
QUARK_FP4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": MX_BLOCK, "scale_format": "e8m0"}
QUARK_CONFIG: Config = {
    "quant_method": "quark",
    "global_quant_config": {
        "weight": QUARK_FP4 | {"is_dynamic": False},
        "input_tensors": QUARK_FP4 | {"is_dynamic": True},
    },
    "export": {"pack_method": "reorder", "weight_format": "real_quantized", "kv_cache_group": []},
}


def spread_scales(scales: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    spread = scales.float().repeat_interleave(FP8_BLOCK, 0).repeat_interleave(FP8_BLOCK, 1)
    return spread[: shape[0], : shape[1]]


def quantise(tensors: Tensors, scale_dtype: torch.dtype = torch.bfloat16) -> Tensors:
    """Block FP8 for the matrices that Qwen and GLM quantise, and their like in other families."""
    stored = unstack_experts(tensors)
    for name in list(filter(QUANTISED.search, stored)):
        weight = stored[name].float()
        scales = torch.nn.functional.max_pool2d(weight.abs()[None], FP8_BLOCK, ceil_mode=True)[0] / FP8_MAX
        # Random blocks would all get much the same scale, and taking a neighbour's would go unseen.
        uneven = 1 + torch.arange(scales.numel(), device=scales.device).view_as(scales) * 0.618 % 1
        scales = (scales * uneven).to(scale_dtype)
        stored[name] = (
            (weight / spread_scales(scales, weight.shape)).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)
        )
        stored[name + SCALE_SUFFIX] = scales
    return stored


def packed_name(name: str, config: Config) -> str | None:
    """What holds a matrix's nibbles in an MXFP4 checkpoint; None if it stays as it is.

    Kimi's come from compressed-tensors and the others' from Quark. GLM packs its shared experts too.
    """
    if is_kimi(config):
        return name + "_packed" if ".experts." in name else None
    is_expert = ".experts." in name or (is_glm(config) and ".shared_experts." in name)
    return name if is_expert and not name.startswith(mtp_prefix(config)) else None


def pack_matrix(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    blocks = torch.unflatten(weight.float(), -1, (-1, MX_BLOCK))
    exponents = (blocks.abs().amax(-1, keepdim=True) / FP4_MAGNITUDES[-1]).log2().ceil().clamp(min=-MX_BIAS)
    magnitudes = torch.tensor(FP4_MAGNITUDES, device=weight.device)
    codes = torch.bucketize(blocks.abs() / exponents.exp2(), (magnitudes[1:] + magnitudes[:-1]) / 2)
    codes = (codes + 8 * (blocks < 0)).flatten(-2).to(torch.uint8)
    return codes[:, 0::2] | codes[:, 1::2] << 4, (exponents[..., 0] + MX_BIAS).to(torch.uint8)


def unpack_matrix(packed: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    magnitudes = torch.tensor(FP4_MAGNITUDES, device=packed.device)
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(-2).int()
    factors = (scales.float() - MX_BIAS).exp2().repeat_interleave(MX_BLOCK, -1)
    return torch.cat([magnitudes, -magnitudes])[codes] * factors


def pack_experts(tensors: Tensors, config: Config) -> Tensors:
    stored = {}
    for name, tensor in unstack_experts(tensors).items():
        if packed := packed_name(name, config):
            stored[packed], stored[name + MX_SCALE_SUFFIX] = pack_matrix(tensor)
        else:
            stored[name] = tensor
    return stored


def quantisation_config(names: Collection[str]) -> Config | None:
    for suffix, settings in [
        ("weight_packed", COMPRESSED_TENSORS_CONFIG),
        ("weight" + MX_SCALE_SUFFIX, QUARK_CONFIG),
        (SCALE_SUFFIX, FP8_CONFIG),
    ]:
        if any(name.endswith(suffix) for name in names):
            return settings
    return None


def widen(tensors: Tensors, dtype: torch.dtype) -> Tensors:
    """Every tensor as plain values. A router's bias keeps its precision."""
    wide = {}
    for stored_name, tensor in tensors.items():
        name = stored_name.removesuffix("_packed")
        if name.endswith((SCALE_SUFFIX, "weight" + MX_SCALE_SUFFIX)):
            continue
        if name + SCALE_SUFFIX in tensors:
            tensor = tensor.float() * spread_scales(tensors[name + SCALE_SUFFIX], tensor.shape)
        elif tensor.dtype == torch.uint8:
            tensor = unpack_matrix(tensor, tensors[name + MX_SCALE_SUFFIX])
        wide[name] = tensor.to(torch.float32 if name.endswith("correction_bias") else dtype)
    return wide
