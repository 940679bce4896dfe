"""Fourier transforms and mel filters."""

from opweld import opset
from opweld.dtypes import f64
from opweld.formats.common.size_operands import scalar, size_in, static, static_axis
from opweld.formats.onnx.table import Node, translates
from opweld.formats.onnx.tensors import dtype_of
from opweld.ir import Size, Value, check
from opweld.ir.sizes import least
from opweld.opset import as_dtype, less, libm, literal, narrow, tensor_of, where
from opweld.opset.coordinates import frames
from opweld.opset.fourier import transformed
from opweld.opset.indexing import positions
from opweld.opset.views import flattened, provided


def _with_known_parts(x: Value) -> Value:
    (parts,) = static(x.shape[-1:], "whether the signal is complex") if x.rank > 1 else (0,)
    check(parts in (1, 2), "the last axis must hold a real number, or a complex one's two parts")
    return opset.reshape(x, shape=(*x.shape[:-1], parts))


@translates("DFT")
def dft(
    x: Value,
    length: Value | None = None,
    axis: Value | int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    node: Node,
) -> Value:
    x = _with_known_parts(x)
    along = static_axis((-2 if node.opset >= 20 else 1) if axis is None else axis, x.rank)
    check(along < x.rank - 1, "the last axis holds the parts of a number")
    usual = 2 * (x.shape[along] - 1) if inverse and onesided else x.shape[along]
    count = size_in(length) if length else usual
    x = provided(x, margin=count - 1, otherwise="the length is not positive")
    y = transformed(x, along, count, inverse=bool(inverse), onesided=bool(onesided))
    return y / tensor_of(count, y.dtype) if inverse else y


@translates("STFT")
def stft(
    signal: Value,
    frame_step: Value,
    window: Value | None = None,
    frame_length: Value | None = None,
    *,
    onesided: int = 1,
) -> Value:
    signal = _with_known_parts(opset.unsqueeze(signal, [2]) if signal.rank == 2 else signal)
    check(signal.rank == 3, f"the signal has rank {signal.rank}, not 3")
    step, total = size_in(frame_step), signal.shape[1]
    length: Size = (
        flattened(window).shape[0] if window else size_in(frame_length) if frame_length else total
    )
    if frame_length and window:
        window = opset.reshape(window, shape=(size_in(frame_length),))
    signal = provided(
        signal,
        margin=least(step - 1, length - 1, total - length),
        otherwise="the frames do not fit the signal",
    )
    y = frames(signal, 1, length, step)
    y = y * opset.reshape(window, shape=(length, 1)) if window else y
    return transformed(y, 2, length, onesided=bool(onesided))


@translates("MelWeightMatrix")
def mel_weights(
    bands: Value,
    length: Value,
    rate: Value,
    lowest: Value,
    highest: Value,
    *,
    output_datatype: int = 1,
) -> Value:
    count, points = size_in(bands), size_in(length)
    low, high = (libm.C_FUNCTIONS["log1p"](scalar(hertz, f64) / 700) for hertz in (lowest, highest))
    mels = (
        as_dtype(opset.iota(count=count + 2), f64) * (high - low) / tensor_of(count + 2, f64) + low
    )
    hertz = 700 * libm.C_FUNCTIONS["expm1"](mels)
    edges = opset.floor(tensor_of(points + 1, f64) * hertz / scalar(rate, f64))
    left, peak, right = (narrow(edges, axis=0, start=i, count=count) for i in range(3))
    place = as_dtype(positions((points // 2 + 1, 1), 0), f64)
    slope = where(
        less(place, peak), (place - left) / (peak - left), (right - place) / (right - peak)
    )
    weights = where(opset.equal(place, peak), literal(1, f64), opset.relu(slope))
    return as_dtype(weights, dtype_of(output_datatype))
