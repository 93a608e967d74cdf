"""The contrib operators of the packed graph, in NumPy, from ONNX Runtime's descriptions of them."""

import numpy as np
from onnx.reference.op_run import OpRun
from scipy.special import erf, softmax


class Contrib(OpRun):
    op_domain = "com.microsoft"


class RemovePadding(Contrib):
    def _run(self, hidden, lengths):
        real = np.arange(hidden.shape[1]) < lengths[:, None]
        offsets = np.argsort(~real.ravel(), kind="stable").reshape(real.shape).astype(np.int32)
        return (
            hidden[real],
            offsets,
            np.append(0, lengths.cumsum()).astype(np.int32),
            lengths.max(keepdims=True),
        )


class RestorePadding(Contrib):
    def _run(self, packed, offsets):
        padded = np.zeros((offsets.size, packed.shape[1]), packed.dtype)
        padded[offsets.ravel()[: len(packed)]] = packed
        return (padded.reshape(*offsets.shape, -1),)


class PackedAttention(Contrib):
    def _run(self, packed, weight, bias, offsets, bounds, num_heads=None):
        contexts = []
        for text in np.split(packed.astype(float) @ weight + bias, bounds[1:-1]):
            query, key, value = text.reshape(len(text), 3, num_heads, -1).transpose(1, 2, 0, 3)
            attention = softmax(query @ key.mT / np.sqrt(query.shape[-1]), axis=-1)
            contexts.append((attention @ value).swapaxes(0, 1).reshape(len(text), -1))
        return (np.concatenate(contexts).astype(packed.dtype),)


class Gelu(Contrib):
    def _run(self, values, **_):
        return ((values * (1 + erf(values / np.sqrt(2))) / 2).astype(values.dtype),)


class FusedMatMul(Contrib):
    def _run(self, left, right, transB=None):
        return (left @ (right.mT if transB else right),)
