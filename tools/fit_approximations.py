"""Fits the float32 polynomials in `opweld.dsl.maths`, and prints their coefficients."""

import math

import numpy as np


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
    return [
        [float(f"{c / high**i:.9g}") for i, c in enumerate(part)] for part in parts
    ], error.max()


def odd(function):
    """f(x) / x, as a function of x²."""
    return lambda square: function(np.sqrt(square)) / np.sqrt(square)


def log_remainder(r):
    """(log(1 + r) - r) / r², by its series, which does not cancel near 0."""
    return sum(-((-r) ** k) / (k + 2) for k in range(60))


if __name__ == "__main__":
    half = math.log(2) / 2 * 1.01
    print("(exp(r) - 1) / r", *fit(lambda r: np.expm1(r) / r, -half, half, 5))
    edges = (math.sqrt(0.5) - 1, math.sqrt(2) - 1)
    print("(log(1 + r) - r) / r²", *fit(log_remainder, *edges, 8))
    print("tanh", *fit(odd(np.tanh), 0, 9.1**2, 4, 4))
    print("erf", *fit(odd(np.vectorize(math.erf)), 0, 3.95**2, 5, 5))
