"""Fits the polynomials of `opweld.dsl.maths`, and writes them to its coefficients.py."""

import math
import subprocess
from pathlib import Path

import mpmath as mp
import numpy as np

PATH = Path(__file__).parents[1] / "src/opweld/dsl/maths/coefficients.py"
DIGITS = {"f32": 24, "f64": 53}
mp.mp.prec = 300


def fit(function, low, high, numerator, denominator=0):
    """P/Q with Q(0) = 1 and near-minimax relative error, by Lawson's reweighted least squares."""
    x = low + (high - low) * (1 - np.cos(np.linspace(0, np.pi, 4001)[1:-1] + 1e-4)) / 2
    y = function(x)
    powers = np.vander(x / high, max(numerator, denominator) + 1, increasing=True)
    above, below = powers[:, 1 : numerator + 1], powers[:, 1 : denominator + 1]
    at_zero = np.float32(function(np.array([1e-14]))[0])  # fixed, so that small inputs stay exact
    weights, q = np.ones_like(x), np.ones_like(x)
    for _ in range(400):
        scale = np.sqrt(weights) / (y * q)
        system = np.hstack([above, -y[:, None] * below]) * scale[:, None]
        solution = np.linalg.lstsq(system, (y - at_zero) * scale, rcond=None)[0]
        q = 1 + below @ solution[numerator:]
        error = np.abs((at_zero + above @ solution[:numerator]) / q / y - 1)
        weights = weights * error / (weights @ error)
    parts = ([at_zero, *solution[:numerator]], [1, *solution[numerator:]])
    return tuple(tuple(float(f"{c / high**i:.9g}") for i, c in enumerate(part)) for part in parts)


def odd(function):
    """f(x) / x, as a function of x²."""
    return lambda square: function(np.sqrt(square)) / np.sqrt(square)


def log_remainder(r):
    """(log(1 + r) - r) / r², by its series, which does not cancel near 0."""
    return sum(-((-r) ** k) / (k + 2) for k in range(60))


def chebyshev(function, low, high, bits, dtype="f64"):
    """The shortest Chebyshev interpolant whose absolute error is under 2 ** -bits."""
    for count in range(2, 40):
        coefficients, error = mp.chebyfit(off_zero(function), [low, high], count, error=True)
        if error < mp.mpf(2) ** -bits:
            return tuple(rounded(c, dtype) for c in reversed(coefficients))
    raise ArithmeticError("the series converges too slowly")


def off_zero(function):
    """The remainders of series are 0 / 0 there."""
    return lambda x: function(x if abs(x) > 1e-25 else mp.mpf(1e-25))


def rounded(number, dtype):
    return float(str(np.float32(number))) if dtype == "f32" else float(number)


def in_each_dtype(function, low, high, spare_bits):
    """A remainder needs fewer `spare_bits` the less of the result it is."""
    return {t: chebyshev(function, low, high, n + spare_bits, t) for t, n in DIGITS.items()}


def odd_remainder(function):
    """(f(x) - x) / x³, as a function of x²."""
    return lambda square: (function(mp.sqrt(square)) / mp.sqrt(square) - 1) / square


def in_parts(number, *widths):
    """Numbers with that many significant bits each, whose sum is `number`."""
    parts = []
    for width in widths:
        rest = number - sum(map(mp.mpf, parts))
        with mp.workprec(width):
            parts.append(float(+rest))
    return tuple(parts)


def scaled_erfc(t):
    x = 3 * (1 + t) / (1 - t)
    return mp.erfc(x) * mp.exp(x * x)


def tables():
    """Each one's name, meaning and value."""
    half, quadrant = math.log(2) / 2 * 1.01, (math.pi / 4 * 1.06) ** 2
    edges, ratio = (math.sqrt(0.5) - 1, math.sqrt(2) - 1), (3 - math.sqrt(8)) ** 2 * 1.001
    yield (
        "LN2",
        "The first part is short, so that its product with any exponent is exact",
        {"f32": in_parts(mp.log(2), 9, 24), "f64": in_parts(mp.log(2), 40, 53)},
    )
    yield (
        "HALF_PI",
        "The nearest number, and its error",
        {t: in_parts(mp.pi / 2, n, n) for t, n in DIGITS.items()},
    )
    yield (
        "HALF_PI_IN_PARTS",
        "float64's parts are short, so that their products need no FMA",
        {"f32": in_parts(mp.pi / 2, 24, 24, 24), "f64": in_parts(mp.pi / 2, 33, 33, 33, 53)},
    )
    yield "EXP", "(exp(r) - 1) / r", fit(lambda r: np.expm1(r) / r, -half, half, 5)[0]
    yield (
        "EXPM1",
        "(exp(r) - 1 - r) / r²",
        in_each_dtype(lambda r: (mp.expm1(r) - r) / r**2, -half, half, 1),
    )
    yield "EXP2_WIDE", "2ʳ", chebyshev(lambda r: 2**r, -0.5, 0.5, 33)
    yield (
        "LOG",
        "(log(1 + r) - r) / r² in float32, and (2 · atanh(s) - 2s) / s³ in float64",
        {
            "f32": fit(log_remainder, *edges, 8)[0],
            "f64": chebyshev(lambda z: 2 * odd_remainder(mp.atanh)(z), 0, ratio, 50),
        },
    )
    yield (
        "LOG2_WIDE",
        "2 · atanh(s) / (s · log(2))",
        chebyshev(lambda z: 2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) / mp.log(2), 0, ratio, 36),
    )
    yield "SIN", "(sin(r) - r) / r³", in_each_dtype(odd_remainder(mp.sin), 0, quadrant, 1)
    yield (
        "COS",
        "(cos(r) - 1 + r² / 2) / r⁴",
        in_each_dtype(lambda z: (mp.cos(mp.sqrt(z)) - 1 + z / 2) / z**2, 0, quadrant, 2),
    )
    yield "ATAN", "(atan(r) - r) / r³", in_each_dtype(odd_remainder(mp.atan), 0, 1, 1)
    yield "ASIN", "(asin(r) - r) / r³", in_each_dtype(odd_remainder(mp.asin), 0, 0.25, 0)
    yield "TANH", "tanh(x) / x, as a quotient", fit(odd(np.tanh), 0, 9.1**2, 4, 4)
    yield "ERF", "erf(x) / x, as a quotient", fit(odd(np.vectorize(math.erf)), 0, 3.95**2, 5, 5)
    yield (
        "ERF_NEAR_ZERO",
        "erf(x) / x - 1",
        chebyshev(lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1, 0, 1, 55),
    )
    yield "ERFC_TAIL", "erfc(x) · exp(x²) from 1 to 6", chebyshev(scaled_erfc, -1 / 2, 1 / 3, 54)
    yield "ERFC_WIDE", "The same from 0 to 10.5", chebyshev(scaled_erfc, -1, 5 / 9, 32)


if __name__ == "__main__":
    lines = [
        '"""Written by tools/fit_approximations.py. Odd and even functions are series in x²."""',
        "\nfrom opweld.dtypes import f32, f64\n",
    ]
    for name, meaning, value in tables():
        lines += [f"# {meaning}.", f"{name} = {value}".replace("'", "")]
    PATH.write_text("\n".join(lines))
    subprocess.run(["ruff", "format", PATH], check=True)
