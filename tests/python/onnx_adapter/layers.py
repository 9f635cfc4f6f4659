"""GEMMs, and the layers that are built on them."""

import math

import tenfuse as tn
from onnx_adapter.elementwise import quantized
from onnx_adapter.node import OPERATORS, Inexpressible, along, operator, wide
from onnx_adapter.shapes import padded

OPERATORS.update(
    MatMul=lambda a, b: a @ b,
    Einsum=lambda *all, equation: tn.einsum(equation, *all),
)


@operator
def Gemm(a, b, c=None, *, alpha, beta, transA, transB):
    a, b = a.mT if transA and a.ndim > 1 else a, b.mT if transB else b
    return tn.gemm(a, b, alpha=alpha, **({} if c is None else {"c": c, "beta": beta}))


@operator
def GroupedMatMul(x, weights, groups, bias=None, *, transB):
    chosen = weights[groups]
    y = x[:, None, None], chosen.mT if transB else chosen
    return tn.gemm(*y, residual=None if bias is None else bias[groups][:, :, None])[:, :, 0]


@operator
def MatMulInteger(a, b, a_zero, b_zero):
    """The zero points come off in the epilogue of the 8-bit GEMM."""
    rows, columns = tn.sum(a, -1, keepdims=True), tn.sum(b, -2, keepdims=True)

    def centred(acc, rows, columns, a_zero, b_zero):
        return (acc - rows * b_zero - (columns - a.shape[-1] * b_zero) * a_zero).astype("int32")

    return tn.fused_matmul(a, b, centred, rows, columns, wide(a_zero), wide(b_zero))


@operator
def QLinearMatMul(a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero):
    scale = wide(a_scale) * wide(b_scale) / wide(y_scale)
    return quantized(MatMulInteger(a, b, a_zero, b_zero) * scale, y_zero, y_zero.dtype)


@operator
def Dropout(x, rate=None, training=None):
    training = training is not None and training.item()
    if training and rate.item() > 0:
        raise Inexpressible("the expected mask is one of NumPy's random numbers")
    y = tn.dropout(x, 0.5 if rate is None else rate.item(), training)
    return y, tn.ones(x.shape, dtype="bool", device=x.device)


def split_heads(x, heads):
    return x if x.ndim == 4 else tn.transpose(x.reshape([*x.shape[:2], heads, -1]), 1, 2)


def join_heads(y, rank):
    return y if rank == 4 else tn.transpose(y, 1, 2).reshape([y.shape[0], y.shape[2], -1])


@operator
def RotaryEmbedding(x, cos, sin, positions=None, *, interleaved, num_heads, rotary_embedding_dim):
    cos, sin = ((each if positions is None else each[positions])[:, None] for each in (cos, sin))
    heads = split_heads(x, num_heads)
    size = rotary_embedding_dim or heads.shape[-1]
    axis, pairs = (-1, [-1, 2]) if interleaved else (-2, [2, -1])
    a, b = tn.unstack(heads[..., :size].reshape([*heads.shape[:3], *pairs]), axis=axis)
    turned = tn.stack([a * cos - b * sin, a * sin + b * cos], axis=axis)
    y = tn.concat([turned.reshape([*heads.shape[:3], size]), heads[..., size:]], axis=-1)
    return join_heads(y, x.ndim)


def attention_bias(q, k, mask, offset, lengths, left, right):
    """What is added to the scores: the mask, and -inf for each key that a query does not see."""
    keys = tn.arange(k.shape[2], device=q.device)
    queries = tn.arange(q.shape[2], device=q.device)[:, None] + offset
    seen = keys < (k.shape[2] if lengths is None else lengths)
    seen = seen & (True if left < 0 else keys >= queries - left)
    seen = seen & (True if right < 0 else keys <= queries + right)
    if mask is not None:
        mask = tn.where(mask, 0, -math.inf) if mask.dtype == "bool" else mask
        mask = padded(mask, {mask.ndim - 1: (0, k.shape[2] - mask.shape[-1])}, value=-math.inf)
    return tn.where(seen, 0 if mask is None else mask, -math.inf).astype(q.dtype)


@operator
def Attention(
    q, k, v, mask=None, past_k=None, past_v=None, lengths=None, *, is_causal, kv_num_heads, outputs,
    left_window_size, q_num_heads, qk_matmul_output_mode, right_window_size, scale, softcap,
):  # fmt: skip
    rank, offset = q.ndim, 0
    q, k, v = split_heads(q, q_num_heads), *(split_heads(x, kv_num_heads) for x in (k, v))
    if past_k is not None:
        k, v, offset = (
            tn.concat([past_k, k], axis=2),
            tn.concat([past_v, v], axis=2),
            past_k.shape[2],
        )
    if lengths is not None:
        lengths = along(lengths, 0, 4)
        offset = lengths - q.shape[2]
    left, right = (-1 if size is None else size for size in (left_window_size, right_window_size))
    bias = attention_bias(q, k, mask, offset, lengths, left, 0 if is_causal else right)
    y = tn.scaled_dot_product_attention(*map(wide, (q, k, v, bias)), scale=scale, enable_gqa=True)
    y = y.astype(q.dtype)
    if not softcap and outputs < 4:
        return join_heads(y, rank), k, v
    # That function neither caps the scores nor shows them.
    keys, values = (tn.repeat(x, q.shape[1] // k.shape[1], axis=1) for x in (k, v))
    scores = tn.gemm(q, keys.mT, alpha=scale or q.shape[-1] ** -0.5, out_dtype="float32")
    capped = softcap * tn.tanh(scores / softcap) if softcap else scores
    is_blind = tn.max(bias, -1, keepdims=True) == -math.inf
    weights = tn.where(is_blind, 0, tn.softmax(capped + bias)).astype(q.dtype)
    shown = (scores, capped, capped + bias, weights)[qk_matmul_output_mode].astype(q.dtype)
    return join_heads(weights @ values if softcap else y, rank), k, v, shown


def recurrent(step, x, w, r, bias, starts, direction, layout):
    """`step(input_terms, recurrent_weight, recurrent_bias, index, *state)` gives the next state."""
    x = tn.transpose(x, 0, 1) if layout else x
    starts = [tn.transpose(s, 0, 1) if layout and s is not None else s for s in starts]
    zero = tn.zeros((x.shape[1], r.shape[2]), dtype=x.dtype, device=x.device)
    sequences, ends = [], []
    for index in range(w.shape[0]):
        w_bias, r_bias = (None, None) if bias is None else tn.unstack(bias[index].reshape([2, -1]))
        order = -1 if direction == "reverse" or index == 1 else 1
        state, hidden = [zero if start is None else start[index] for start in starts], []
        for terms in tn.unstack(tn.linear(x, w[index], w_bias))[::order]:
            state = step(terms, r[index], r_bias, index, *state)
            hidden.append(state[0])
        sequences.append(tn.stack(hidden[::order]))
        ends.append(state)
    y = tn.stack(sequences, axis=1)
    lasts = [tn.stack(each, axis=layout) for each in zip(*ends, strict=True)]
    return tn.permute_dims(y, [2, 0, 1, 3]) if layout else y, *lasts


@operator
def RNN(x, w, r, bias=None, *, direction, layout):
    def step(terms, r, r_bias, index, h):
        return [tn.tanh(tn.linear(h, r, r_bias, residual=terms))]

    return recurrent(step, x, w, r, bias, [None], direction, layout)


@operator
def GRU(x, w, r, bias=None, *, direction, layout):
    def step(terms, r, r_bias, index, h):
        size = h.shape[1]
        gates = tn.sigmoid(tn.linear(h, r, r_bias, residual=terms))
        update, reset = gates[:, :size], gates[:, size : 2 * size]
        fresh = tn.tanh(tn.linear(reset * h, r, r_bias, residual=terms)[:, 2 * size :])
        return [(1 - update) * fresh + update * h]

    return recurrent(step, x, w, r, bias, [None], direction, layout)


@operator
def LSTM(x, w, r, bias=None, lengths=None, h=None, c=None, peepholes=None, *, direction, layout):
    assert lengths is None or set(lengths.tolist()) == {x.shape[layout]}

    def step(terms, r, r_bias, index, h, c):
        enter, show, keep, fresh = tn.split(tn.linear(h, r, r_bias, residual=terms), h.shape[1], 1)
        peep = [0] * 3 if peepholes is None else tn.split(peepholes[index], h.shape[1])
        c = tn.sigmoid(keep + peep[2] * c) * c + tn.sigmoid(enter + peep[0] * c) * tn.tanh(fresh)
        return [tn.sigmoid(show + peep[1] * c) * tn.tanh(c), c]

    return recurrent(step, x, w, r, bias, [h, c], direction, layout)
