"""Fused activations, products and normalisations."""

from collections.abc import Sequence
from typing import Any

from opweld import opset
from opweld.dtypes import f32, i32
from opweld.formats.onnx.operators.algebra import gemm, matmul
from opweld.formats.onnx.operators.norms import normalised_groups, shift_and_scale
from opweld.formats.onnx.operators.recurrent import activation_named
from opweld.formats.onnx.operators.windows import conv
from opweld.formats.onnx.translation import Node, translates
from opweld.ir import Value, check
from opweld.opset import gather, literal, swap_last
from opweld.opset.elementwise import clipped
from opweld.opset.indexing import checked_index, filled
from opweld.opset.views import moved_axis


@translates("com.microsoft.Gelu", "com.microsoft.BiasGelu")
def gelu(x: Value, bias: Value | None = None) -> Value:
    return opset.gelu(x + bias if bias else x)


@translates("com.microsoft.FastGelu")
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return opset.gelu(x + bias if bias else x, approximate=True)


@translates("com.microsoft.QuickGelu")
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return opset.silu(x) if alpha == 1 else x * opset.sigmoid(x * alpha)


@translates("com.microsoft.FusedMatMul")
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(x: Value, transposed: int, batch_is_second: int) -> Value:
        x = moved_axis(x, 0, -2) if batch_is_second else x
        return swap_last(x) if transposed and x.rank > 1 else x

    y = matmul(arranged(a, transA, transBatchA), arranged(b, transB, transBatchB))
    return y if alpha == 1 else y * alpha


def _activated(y: Value, name: str, parameters: Sequence[float | None]) -> Value:
    """A parameter that is None has its default."""
    given = [[] if each is None else [each] for each in (*parameters, None, None)]
    if name == "Clip" and given[0] and given[1]:
        return clipped(y, given[0][0], given[1][0])
    return activation_named(name, list(map(iter, given)))(y) if name else y


@translates("com.microsoft.FusedConv")
def fused_conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Value:
    y = conv(x, w, bias, **attributes)
    return _activated(y + residual if residual else y, activation, activation_params)


@translates("com.microsoft.FusedGemm")
def fused_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Value:
    y = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    second = activation_gamma if activation == "Selu" else activation_beta
    return _activated(y, activation, [activation_alpha, second])


def _with_skip(x: Value, skip: Value, bias: Value | None) -> Value:
    return (x + bias if bias else x) + skip


def _statistics(x: Value, epsilon: float, node: Node, *, centred: bool) -> Sequence[Value | None]:
    if not (node.wants(1) or node.wants(2)):
        return [None, None]
    return shift_and_scale(opset.as_dtype(x, f32), (-1,), epsilon, centred=centred)


@translates("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    x: Value,
    skip: Value,
    gain: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
    node: Node,
) -> list[Value | None]:
    total = _with_skip(x, skip, bias)
    y = opset.layer_norm(total, gain, shift or literal(0, x.dtype), axes=(-1,), eps=epsilon)
    return [y, *_statistics(total, epsilon, node, centred=True), total]


@translates("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    x: Value,
    skip: Value,
    gain: Value,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
    node: Node,
) -> list[Value | None]:
    total = _with_skip(x, skip, bias)
    y = opset.rms_norm(total, gain, axes=(-1,), eps=epsilon)
    return [y, *_statistics(total, epsilon, node, centred=False), total]


@translates("com.microsoft.GroupNorm", "com.microsoft.SkipGroupNorm")
def group_norm(
    x: Value,
    gain: Value,
    shift: Value,
    skip: Value | None = None,
    bias: Value | None = None,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> list[Value]:
    check(x.rank == 4 and activation in (0, 1), "needs rank 4, and the activation 0 or 1")
    channels = -1 if channels_last else 1
    total = moved_axis(x, channels, -1)
    if skip:
        skip = opset.unsqueeze(skip, [1, 2]) if skip.rank == 2 else moved_axis(skip, channels, -1)
        total = _with_skip(total, skip, bias)
    y = normalised_groups(moved_axis(total, -1, 1), gain, shift, groups, epsilon)
    y = moved_axis(opset.silu(y) if activation else y, 1, channels)
    return [y, moved_axis(total, -1, channels)]


@translates("com.microsoft.EmbedLayerNormalization")
def embed_layer_norm(
    tokens: Value,
    segments: Value | None,
    words: Value,
    places: Value,
    segment_table: Value | None,
    gain: Value,
    shift: Value,
    mask: Value | None = None,
    positions: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Value]:
    tables = filter(None, (words, places, segment_table))
    check(tokens.rank and all(x.rank == 2 for x in tables), "needs tokens, and tables of rank 2")

    def rows(table: Value, indices: Value) -> Value:
        return gather(table, checked_index(indices, size=table.shape[0], wrap=False), axis=0)

    total = rows(words, tokens) + rows(places, positions or opset.iota(count=tokens.shape[-1]))
    if segments and segment_table:
        total += rows(segment_table, segments)
    seen = opset.as_dtype(opset.equal(mask, 1), i32) if mask else filled(tokens.shape, 0, i32)
    lengths = opset.squeeze(opset.reduce_sum(seen, axes=(-1,)), [-1])
    return [opset.layer_norm(total, gain, shift, axes=(-1,), eps=epsilon), lengths, total]
