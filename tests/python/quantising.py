"""The online formats in torch. Each function gives the values that its format leaves of a tensor."""

import torch
from stored_formats import FP4_MAGNITUDES, FP8_BLOCK, FP8_MAX, MX_BIAS, MX_BLOCK, spread_scales


def through_fp8(values, largest):
    scales = largest.clamp(min=1e-10) / torch.tensor(FP8_MAX)
    return (values / scales).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).float() * scales


def fp8_by_row(values):
    return through_fp8(values, values.abs().amax(-1, keepdim=True))


def fp8_by_row_and_block(rows):
    return torch.cat([fp8_by_row(block) for block in rows.split(FP8_BLOCK, -1)], -1)


def fp8_by_block(weight):
    largest = torch.nn.functional.max_pool2d(weight.abs()[None], FP8_BLOCK, ceil_mode=True)[0]
    return through_fp8(weight, spread_scales(largest, weight.shape))


def mxfp4(weight):
    groups = torch.unflatten(weight.double(), -1, (-1, MX_BLOCK))
    largest = groups.abs().amax(-1, keepdim=True)
    scales = torch.exp2((torch.frexp(largest / 3.5).exponent - 1).clamp(min=-MX_BIAS).double())
    # The first of two equal distances wins, so the even codes come first.
    choices = torch.tensor(FP4_MAGNITUDES[0::2] + FP4_MAGNITUDES[1::2], dtype=torch.double)
    nearest = choices[((groups.abs() / scales)[..., None] - choices).abs().argmin(-1)]
    return (nearest * scales).copysign(groups).flatten(-2).float()


WEIGHTS = {"ptpc_fp8": fp8_by_row, "per_block_fp8": fp8_by_block, "mxfp4": mxfp4}
INPUTS = {
    "ptpc_fp8": fp8_by_row,
    "per_block_fp8": fp8_by_row_and_block,
    "mxfp4": lambda rows: rows,
}
