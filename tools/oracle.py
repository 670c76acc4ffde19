"""Log-probabilities from transformers, in FP32 or at a served precision."""

from pathlib import Path
from typing import Any

import torch
from model_configs import Config, Tensors, empty_model, is_tied, text_config
from safetensors.torch import load_file
from stored_formats import FP8_BLOCK, FP8_MAX, SCALE_SUFFIX, spread_scales

LOGIT_ROWS = 256


def read_tensors(folder: Path, device: str = "cpu") -> Tensors:
    files = sorted(path for path in folder.glob("*.safetensors") if path.name != "expected.safetensors")
    return {name: tensor for path in files for name, tensor in load_file(path, device).items()}


def quantise_input(_module: torch.nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    """Rounds to FP8 and back, with one scale for each token and 128 columns."""
    (x,) = inputs
    padded = torch.nn.functional.pad(x.float(), (0, -x.shape[-1] % FP8_BLOCK))
    blocks = torch.unflatten(padded, -1, (-1, FP8_BLOCK))
    scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-10) / FP8_MAX
    rounded = (blocks / scales).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).float() * scales
    return rounded.flatten(-2)[..., : x.shape[-1]].to(x.dtype)


class Oracle:
    """The text model of a checkpoint. In BF16, matrices that are stored as FP8 also get FP8 inputs.

    FP8 weights are widened here, since transformers' own FP8 path drops the scales of some Qwen matrices.
    """

    def __init__(self, config: Config, tensors: Tensors, dtype: torch.dtype = torch.float32) -> None:
        torch.backends.cudnn.allow_tf32 = False
        self.model = empty_model(text_config(config) | {"tie_word_embeddings": False}).eval()
        weights = {}
        for stored_name, tensor in tensors.items():
            if stored_name.startswith(("mtp.", "model.visual.")) or stored_name.endswith(SCALE_SUFFIX):
                continue
            name = stored_name.replace("model.language_model.", "model.")
            scales = tensors.get(stored_name + SCALE_SUFFIX)
            weights[name] = (
                tensor if scales is None else tensor.float() * spread_scales(scales, tensor.shape)
            ).to(dtype)
            if scales is not None and dtype != torch.float32:
                self.model.get_submodule(name.removesuffix(".weight")).register_forward_pre_hook(
                    quantise_input
                )
        embedding = weights["model.embed_tokens.weight"]
        if is_tied(config):
            weights["lm_head.weight"] = embedding
        self.model.load_state_dict(weights, assign=True)
        self.device = embedding.device
        # Its frequencies are no weights, so they were never given storage.
        rotary: Any = type(self.model.model.rotary_emb)
        self.model.model.rotary_emb = rotary(self.model.config).to(self.device)

    @torch.inference_mode()
    def score(self, tokens: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
        """For each token but the first, its log-probability and that of the likeliest one in its place."""
        ids = torch.tensor(tokens, device=self.device)
        hidden = self.model.model(ids[None, :-1], use_cache=False).last_hidden_state[0]
        own, best = [], []
        for rows, following in zip(hidden.split(LOGIT_ROWS), torch.split(ids[1:], LOGIT_ROWS), strict=True):
            logprobs = self.model.lm_head(rows).float().log_softmax(-1)
            own.append(logprobs.gather(-1, following[:, None])[:, 0])
            best.append(logprobs.amax(-1))
        return torch.cat(own).cpu(), torch.cat(best).cpu()
