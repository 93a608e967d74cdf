"""Rounds a matrix to int8 so that its products change little, as GPTQ does (Frantar et al., 2023).

Rounding each weight to the nearest makes the same error for every token. Such errors add up over a text,
and tilt all its logits one way.
"""

import numpy as np
from scipy.linalg import cholesky

from foldstream.arrays import Floats, Ints

_LARGEST, _LARGEST_PAIR = 127, 128
# How far to distrust the correlations in a sample that has as many rows as columns.
_DAMPING = 0.3


def round_weights(matrix: Floats, rows: Floats) -> tuple[Ints, Floats]:
    """int8 weights, and a scale per column. `rows` are a sample of what the matrix multiplies.

    Without VNNI, x86 adds each pair of neighbouring u8 x s8 products in 16 bits. Keeping every pair of
    weights within 128 rules out saturation, so all CPUs compute the same integers. That costs about half
    a bit, where 7-bit weights would cost a whole one.
    """
    size = len(matrix)
    pairs = np.abs(matrix[: size - 1 : 2] + matrix[1::2])
    scales = np.maximum(np.abs(matrix).max(axis=0), pairs.max(axis=0)).clip(1e-12) / _LARGEST
    wanted, shares = matrix / scales, _shares(rows)
    rounded, errors = np.zeros((size + 1, len(scales)), np.float32), np.zeros_like(wanted)
    for row in reversed(range(size)):
        mate, target = rounded[row ^ 1], wanted[row] + shares[row, row + 1 :] @ errors[row + 1 :]
        paired = np.rint(target).clip(-_LARGEST_PAIR - mate, _LARGEST_PAIR - mate)
        rounded[row] = paired.clip(-_LARGEST, _LARGEST)
        errors[row] = wanted[row] - rounded[row]
    return rounded[:size].astype(np.int8), scales.astype(np.float32)


def _shares(rows: Floats) -> Floats:
    """By input and later input: how much of the latter's error the former's weights can make good."""
    moments = (rows.T @ rows).astype(np.float64)
    moments[np.diag_indices_from(moments)] += _DAMPING * moments.trace() / len(rows) + 1e-12
    factor: Floats = cholesky(moments, overwrite_a=True)
    return (factor / factor.diagonal()[:, None]).astype(np.float32, order="C")
