"""Ways into transformers' modules that leave their code as it is: roundings, and forced choices."""

from collections.abc import Callable
from typing import Any

import torch
from stored_formats import FP8_BLOCK, FP8_MAX
from torch.overrides import TorchFunctionMode

Rounding = Callable[[torch.Tensor], torch.Tensor]


def to_bf16(x: torch.Tensor) -> torch.Tensor:
    return x.bfloat16().to(x.dtype)


def to_fp8(x: torch.Tensor) -> torch.Tensor:
    return x.clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).to(x.dtype)


def to_fp8_by_row(x: torch.Tensor) -> torch.Tensor:
    """Under a scale for each row that is a power of two, as GLM's indexer is served."""
    scales = (x.float().abs().amax(-1, keepdim=True).clamp(min=1e-10) / FP8_MAX).log2().ceil().exp2()
    return (to_fp8(x / scales) * scales).to(x.dtype)


def to_fp8_by_band(x: torch.Tensor) -> torch.Tensor:
    """Under a scale for each token and 128 columns."""
    padded = torch.nn.functional.pad(x.float(), (0, -x.shape[-1] % FP8_BLOCK))
    blocks = torch.unflatten(padded, -1, (-1, FP8_BLOCK))
    scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-10) / FP8_MAX
    return (to_fp8(blocks / scales) * scales).flatten(-2)[..., : x.shape[-1]].to(x.dtype)


class Tap(TorchFunctionMode):
    """Sees the torch calls of one module's forward."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        forward = module.forward

        def tapped(*args: Any, **kwargs: Any) -> Any:
            with self:
                return forward(*args, **kwargs)

        module.forward = tapped

    def call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.call(function, *args, **kwargs or {})


class Fp8Inputs(Tap):
    """For a matrix or a set of experts."""

    def call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        if function is torch.nn.functional.linear:
            args = (to_fp8_by_band(args[0]), *args[1:])
        return function(*args, **kwargs)


class IndexRounding(Tap):
    """An FP8 index cache rounds the queries too."""

    def __init__(self, indexer: Any, cache_type: str) -> None:
        super().__init__(indexer)
        self.cache_type = cache_type
        self.n_products = 0

    def call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        if function is not torch.matmul:
            return function(*args, **kwargs)
        self.n_products += 1
        # Every other product weighs the heads' scores.
        if self.n_products % 2 == 0:
            return function(*args)
        queries, keys = args[0], args[1].mT
        if self.cache_type == "fp8":
            return to_fp8_by_row(queries) @ to_fp8_by_row(keys).mT
        return queries @ to_bf16(keys).mT


class Chooser(Tap):
    """A router's or an indexer's top-k. It keeps the last scores, and answers `forced` if that is set."""

    def __init__(self, module: Any, kind: str) -> None:
        super().__init__(module)
        self.kind = kind
        self.forced: torch.Tensor | None = None
        self.scores = torch.empty(0)

    def call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        if function not in (torch.topk, torch.Tensor.topk):
            return function(*args, **kwargs)
        scores = args[0]
        # Routers first choose among their groups, of which there is one.
        if self.kind == "experts" and (scores.ndim != 2 or scores.shape[-1] == 1):
            return function(*args, **kwargs)
        self.scores = scores.flatten(end_dim=-2).float()
        if self.forced is None:
            return function(*args, **kwargs)
        indices = self.forced.to(scores.device).view(*scores.shape[:-1], -1)
        return torch.return_types.topk((scores.gather(-1, indices), indices))


class RoundingCache:
    """Stands in for the cache of an attention layer that sees the whole text at once."""

    def __init__(self, rounding: Rounding) -> None:
        self.rounding = rounding

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any) -> tuple[torch.Tensor, torch.Tensor]:
        return self.rounding(keys), self.rounding(values)


def round_cache(attention: Any, cache_type: str) -> None:
    cache = RoundingCache({"bf16": to_bf16, "fp8": to_fp8}[cache_type])
    if hasattr(attention, "expand_kv"):
        expand = attention.expand_kv
        attention.expand_kv = lambda latents, shared_keys: expand(*cache.update(latents, shared_keys))
    else:
        attention.register_forward_pre_hook(
            lambda _, args, kwargs: (args, kwargs | {"past_key_values": cache}), with_kwargs=True
        )
