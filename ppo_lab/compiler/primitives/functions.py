"""Exponentials and their kin on float32 vectors. The C library would compute one number at a time.

Each is within a few units in the last place, and gives torch's results for infinities and NaN.
"""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from ppo_lab.compiler.primitives.vectors import I32, TYPES, Value, where

_FLOAT = TYPES["float32"]
# log(2) in two parts. The first has so few bits that its product with an exponent is exact.
_LOG2_HIGH = round(math.log(2) * 2**12) / 2**12
_LOG2_LOW = math.log(2) - _LOG2_HIGH
# Adding this to a small float32 rounds it to an integer, which is then in the lowest bits of the sum.
_ROUNDER = 1.5 * 2**23
# The coefficients of N / x and of D in `tanh`, by powers of x^2.
TANH_N = tuple(map(np.float32, (1, 3.165359678e-2, 1.640285921e-4, 9.283352548e-8)))
TANH_D = tuple(map(np.float32, (2, 2.299738575e-1, 2.825881884e-3, 5.733769154e-6)))


def exp(x: Value) -> Value:
    vanishes = x < -104  # computing a result that underflows would be slow
    exponent, rest = _split_exp(where(vanishes, 0, x))
    half = exponent >> 1  # in two factors, since 2^exponent itself may not fit in a float32
    return where(vanishes, 0, (rest + 1) * _power_of_two(half) * _power_of_two(exponent - half))


def expm1(x: Value) -> Value:
    exponent, rest = _split_exp(where(x < -20, -20, x))
    half = _power_of_two(exponent - 1)
    return 2 * half.times_plus(rest, half - 0.5)


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def tanh(x: Value) -> Value:
    """With a rational fit N / D of tanh(x / 2) on [0, 10], tanh(x) = 2 N D / (N^2 + D^2), to within 3e-10.

    The gradient is 1 - tanh^2, so near 1 every bit counts. There the distance to 1 is computed instead, as
    (D - N)^2 / (N^2 + D^2): the result then rounds as torch's does, reaches 1, and never passes it.
    """
    size = abs(x)
    size = where(size > 10, 10, size)
    square = size * size
    n = size * _polynomial(square, list(map(float, TANH_N)))
    d = _polynomial(square, list(map(float, TANH_D)))
    near_one, gap = size > 1, d - n
    ratio = where(near_one, gap * gap, (n + n) * d) / n.times_plus(n, d * d)
    return where(near_one, 1 - ratio, ratio).intrinsic("copysign", x)


def log(x: Value) -> Value:
    """With x = m 2^e and m near 1, log(m) = 2 atanh(s) = 2 (s + s^3 / 3 + ...), where s = (m - 1) / (m + 1)."""
    is_denormal = x < 2.0**-126
    bits = where(is_denormal, x * 2.0**23, x).converted("bitcast", I32)
    exponent = (bits - int(np.float32(math.sqrt(0.5)).view(np.int32))) >> 23
    m = (bits - (exponent << 23)).converted("bitcast", _FLOAT)
    e = where(is_denormal, exponent - 23, exponent).converted("sitofp", _FLOAT)
    s = (m - 1) / (m + 1)
    log_m = (s * s * s).times_plus(_polynomial(s * s, [2 / odd for odd in (3, 5, 7, 9)]), s + s)
    usual = e.times_plus(_LOG2_HIGH, e.times_plus(_LOG2_LOW, log_m))
    return where(x > 0, where(x == math.inf, x, usual), where(x == 0, x.like(-math.inf), math.nan))


def log1p(x: Value) -> Value:
    """log(1 + x), with a correction for what the sum has rounded away."""
    rounded = 1 + x
    return log(rounded) + where((rounded > 0) & (rounded < math.inf), (x - (rounded - 1)) / rounded, 0)


def erf(x: Value) -> Value:
    """The Taylor series below 1. From there on, 1 - exp(a polynomial fit of log(1 - erf))."""
    size = abs(x)
    size = where(size > 4, 4, size)
    series = [(-1) ** k / (math.factorial(k) * (2 * k + 1)) * 2 / math.sqrt(math.pi) for k in range(11)]
    fit = Chebyshev.interpolate(np.vectorize(lambda t: math.log(math.erfc(1 + t))), 8, domain=[0, 3])
    far = 1 - exp(_polynomial(size - 1, fit.convert(kind=Polynomial).coef.astype(float).tolist()))
    return where(size < 1, size * _polynomial(size * size, series), far).intrinsic("copysign", x)


def _split_exp(x: Value) -> tuple[Value, Value]:
    """The integer n and the small q for which exp(x) = 2^n (1 + q). Past 89, every float32 result overflows."""
    x = where(x > 89, 89, x)
    shifted = x.times_plus(1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER
    r = n.times_plus(-_LOG2_LOW, n.times_plus(-_LOG2_HIGH, x))
    q = (r * r).times_plus(_polynomial(r, [1 / math.factorial(k) for k in range(2, 8)]), r)
    return shifted.converted("bitcast", I32) - int(np.float32(_ROUNDER).view(np.int32)), q


def _power_of_two(exponent: Value) -> Value:
    return ((exponent + 127) << 23).converted("bitcast", _FLOAT)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule. The constant term comes first."""
    return reduce(lambda total, each: total.times_plus(x, each), coefficients[-2::-1], x.like(coefficients[-1]))
