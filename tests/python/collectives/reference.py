"""What a reduction must give, computed in one process."""

import functools

import numpy as np
import torch

from .values import DTYPES, FLOAT8S, INTEGERS

BITWISE = ["BAND", "BOR", "BXOR"]
_STEPS = {
    "SUM": np.add,
    "AVG": np.add,
    "PREMUL_SUM": np.add,
    "PRODUCT": np.multiply,
    "MIN": np.minimum,
    "MAX": np.maximum,
    "BAND": np.bitwise_and,
    "BOR": np.bitwise_or,
    "BXOR": np.bitwise_xor,
}


def ops_for(dtype: torch.dtype) -> list[str]:
    if dtype.is_complex:
        return ["SUM", "AVG"]
    if dtype == torch.bool:
        return [op for op in _STEPS if op not in ("AVG", "PREMUL_SUM")]
    return [op for op in _STEPS if dtype in INTEGERS or op not in BITWISE]


DTYPES_AND_OPS = [(dtype, op) for dtype in DTYPES for op in ops_for(dtype)]


def factor_for(dtype: torch.dtype) -> float:
    # float32 holds a float8 value times 0.75 exactly.
    return 3.0 if dtype in INTEGERS else 0.75 if dtype in FLOAT8S else 0.3


def _widen(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor


def fold(inputs: list[torch.Tensor], op: str) -> torch.Tensor:
    """From the first rank to the last. Narrow floats go through float32 and round once."""
    dtype, shape = inputs[0].dtype, inputs[0].shape
    if op == "PREMUL_SUM":
        # float8 has no arithmetic of its own, so its products stay in float32.
        product = torch.float32 if dtype in FLOAT8S else dtype
        inputs = [(_widen(tensor) * factor_for(dtype)).to(product) for tensor in inputs]
    result = functools.reduce(_STEPS[op], [_widen(tensor).flatten().numpy() for tensor in inputs])
    if op == "AVG":
        result = (result / len(inputs)).astype(result.dtype)
    return torch.from_numpy(result).to(dtype).reshape(shape)


def depends_on_order(dtype: torch.dtype, op: str) -> bool:
    # float32 holds sums and products of five float8 values exactly.
    return dtype.is_floating_point and dtype not in FLOAT8S and op not in ("MIN", "MAX")


def rounding_bound(inputs: list[torch.Tensor], op: str) -> torch.Tensor:
    """How far from `fold` another order may end, if it rounds to the dtype at every step."""
    scale = fold([_widen(tensor).abs() for tensor in inputs], op)
    return scale * ((len(inputs) + 1) * torch.finfo(inputs[0].dtype).eps / 2)
