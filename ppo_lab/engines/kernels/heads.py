"""Kernels for the action distributions: sampling, log-probabilities, entropies and their gradients.

`outputs` are the actor's (n, width) logits or means. For categorical actions, the logits of dimension d are the columns
from `bounds[d]` to `bounds[d + 1]`; a Discrete space has one dimension.
"""

import math
from functools import partial

import numpy as np

from ppo_lab.engines.kernels.jit import kernel

CATEGORICAL, BERNOULLI, GAUSSIAN = range(3)

f32 = np.float32
_HALF_LOG_TAU = f32(0.5 * math.log(math.tau))


@kernel
def _softplus(x: float) -> float:
    return (x if x > 0 else x - x) + math.log1p(math.exp(-abs(x)))


@kernel
def _largest(row: np.ndarray, low: int, high: int) -> float:
    largest = row[low]
    for j in range(low + 1, high):
        largest = max(largest, row[j])
    return largest


@partial(kernel, reorder=False)
def _largest_log_prob(largest: float, total: float) -> float:
    """largest - logsumexp, where `total` sums exp(logit - largest).

    That is -log(total), but torch rounds the logsumexp first. With logits in the hundreds, that rounding is as large as
    the gradient of a policy that is sure of its action, so it is kept.
    """
    return largest - (largest + math.log(total))


@kernel
def sample(
    kind: int,
    bounds: np.ndarray,
    outputs: np.ndarray,
    log_std: np.ndarray,
    noise: np.ndarray,
    actions: np.ndarray,
    log_probs: np.ndarray,
) -> None:
    """Fill `actions` and `log_probs`, turning torch's random numbers into the actions that torch would sample.

    For categorical actions, `noise` has one (n, choices) block for each dimension.
    """
    n, width = outputs.shape
    for i in range(n):
        row, log_prob = outputs[i], f32(0)
        if kind == CATEGORICAL:  # argmax(p / exponential noise)
            for dimension in range(len(bounds) - 1):
                low, high = bounds[dimension], bounds[dimension + 1]
                largest, first = _largest(row, low, high), n * low + i * (high - low) - low
                total, best, choice = f32(0), f32(-1), low
                for j in range(low, high):
                    weight = math.exp(row[j] - largest)
                    total += weight
                    if weight / noise[first + j] > best:
                        best, choice = weight / noise[first + j], j
                actions[i, dimension] = choice - low
                log_prob += (row[choice] - largest) + _largest_log_prob(largest, total)
        elif kind == BERNOULLI:  # uniform noise < p
            for j in range(width):
                on = noise[i * width + j] < f32(1) / (f32(1) + math.exp(-row[j]))
                actions[i, j] = on
                log_prob -= _softplus(-row[j] if on else row[j])
        else:  # mean + std * normal noise
            for j in range(width):
                std = math.exp(log_std[j])
                actions[i, j] = row[j] + noise[i * width + j] * std
                z = (actions[i, j] - row[j]) / std
                log_prob -= f32(0.5) * z * z + log_std[j] + _HALF_LOG_TAU
        log_probs[i] = log_prob


@kernel
def score(
    kind: int,
    bounds: np.ndarray,
    outputs: np.ndarray,
    log_std: np.ndarray,
    actions: np.ndarray,
    scores: np.ndarray,
    slopes: np.ndarray,
) -> None:
    """Fill scores[0] with the (n,) log-probabilities of the actions, and scores[1] with the entropies.

    slopes[0] gets d log_prob / d outputs, and slopes[1] gets d entropy / d outputs. For a Gaussian that is 0, so there
    slopes[1] gets d log_prob / d log_std.
    """
    n, width = outputs.shape
    if kind == GAUSSIAN:
        inverse_std = np.empty(width, np.float32)
        constant = f32(0)
        for j in range(width):
            inverse_std[j] = math.exp(-log_std[j])
            constant += log_std[j] + _HALF_LOG_TAU
        for i in range(n):
            squares = f32(0)
            for j in range(width):
                z = (actions[i, j] - outputs[i, j]) * inverse_std[j]
                squares += z * z
                slopes[0, i, j], slopes[1, i, j] = z * inverse_std[j], z * z - f32(1)
            scores[0, i], scores[1, i] = -f32(0.5) * squares - constant, f32(0.5) * f32(width) + constant
        return
    for i in range(n):
        row, log_prob, entropy = outputs[i], f32(0), f32(0)
        if kind == CATEGORICAL:
            for dimension in range(len(bounds) - 1):
                low, high = bounds[dimension], bounds[dimension + 1]
                largest, total, weighted = _largest(row, low, high), f32(0), f32(0)
                for j in range(low, high):
                    weight = slopes[0, i, j] = math.exp(row[j] - largest)
                    total += weight
                    weighted += weight * (row[j] - largest) if weight > 0 else f32(0)  # a masked logit is -inf
                top, mean = _largest_log_prob(largest, total), weighted / total
                choice, top_p = low + int(actions[i, dimension]), math.exp(top)
                for j in range(low, high):
                    p, rounded_p = slopes[0, i, j] / total, slopes[0, i, j] * top_p
                    slopes[0, i, j] = f32(j == choice) - rounded_p
                    slopes[1, i, j] = p * (mean - (row[j] - largest)) + (rounded_p - p) if p > 0 else f32(0)
                # A callback may have stored an action outside its space. That must not read out of bounds.
                log_prob += (row[choice] - largest) + top if low <= choice < high else f32(np.nan)
                entropy -= top + mean
        else:
            for j in range(width):
                p, softplus = f32(1) / (f32(1) + math.exp(-row[j])), _softplus(row[j])
                slopes[0, i, j], slopes[1, i, j] = actions[i, j] - p, -row[j] * p * (f32(1) - p)
                log_prob += actions[i, j] * row[j] - softplus
                entropy += softplus - p * row[j]
        scores[0, i], scores[1, i] = log_prob, entropy


@kernel
def chain(kind: int, slopes: np.ndarray, d_scores: np.ndarray, d_outputs: np.ndarray, d_log_std: np.ndarray) -> None:
    """The chain rule: from the gradient of `scores`, set the gradient of the outputs and add to that of `log_std`."""
    n, width = d_outputs.shape
    for i in range(n):
        for j in range(width):
            d_outputs[i, j] = d_scores[0, i] * slopes[0, i, j]
            if kind == GAUSSIAN:
                d_log_std[j] += d_scores[0, i] * slopes[1, i, j] + d_scores[1, i]
            else:
                d_outputs[i, j] += d_scores[1, i] * slopes[1, i, j]
