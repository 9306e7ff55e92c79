"""Each probed op and its gradients in NumPy's float64, so that a fault in torch's path cannot reach the reference.

Every function takes the inputs and then ``up``, the gradient of the output. It returns the output, and then the
gradient of each input.
"""

import numpy as np

Array = np.ndarray
NORM_EPSILON = 1e-5


def matmul(a: Array, b: Array, up: Array) -> list[Array]:
    return [a @ b, up @ b.T, a.T @ up]


def linear(x: Array, weight: Array, bias: Array, up: Array) -> list[Array]:
    return [x @ weight.T + bias, up @ weight, up.T @ x, up.sum(0)]


def convolution(x: Array, weight: Array, up: Array) -> list[Array]:
    """Convolve with stride 2 and no padding."""
    out = np.zeros_like(up)
    dx = np.zeros_like(x)
    dweight = np.zeros_like(weight)
    for i, j in np.ndindex(*weight.shape[2:]):
        window = np.s_[:, :, i : i + 2 * up.shape[2] : 2, j : j + 2 * up.shape[3] : 2]
        out += np.tensordot(x[window], weight[:, :, i, j], (1, 1)).transpose(0, 3, 1, 2)
        dx[window] += np.tensordot(up, weight[:, :, i, j], (1, 0)).transpose(0, 3, 1, 2)
        dweight[:, :, i, j] = np.tensordot(up, x[window], ((0, 2, 3), (0, 2, 3)))
    return [out, dx, dweight]


def batch_norm(x: Array, weight: Array, bias: Array, up: Array) -> list[Array]:
    axes = (0, 2, 3)
    weight = weight[:, None, None]
    bias = bias[:, None, None]
    spread = np.sqrt(x.var(axes, keepdims=True) + NORM_EPSILON)
    normal = (x - x.mean(axes, keepdims=True)) / spread
    dx = weight / spread * (up - up.mean(axes, keepdims=True) - normal * (up * normal).mean(axes, keepdims=True))
    return [normal * weight + bias, dx, (up * normal).sum(axes), up.sum(axes)]


def attention(query: Array, key: Array, value: Array, up: Array) -> list[Array]:
    scale = query.shape[-1] ** -0.5
    weights = np.exp(scale * query @ key.swapaxes(-1, -2))
    weights /= weights.sum(-1, keepdims=True)
    out = weights @ value
    dscores = scale * weights * (up @ value.swapaxes(-1, -2) - (up * out).sum(-1, keepdims=True))
    return [out, dscores @ key, dscores.swapaxes(-1, -2) @ query, weights.swapaxes(-1, -2) @ up]


def row_sums(x: Array, up: Array) -> list[Array]:
    return [x.sum(1), np.broadcast_to(up[:, None], x.shape)]
