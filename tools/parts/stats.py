"""Statistics over seeds. Bootstraps are seeded, so the same runs give the same figures."""

import math
from collections.abc import Callable

import numpy as np


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """Along the last axis, the mean without the lowest and highest quarter, each rounded down to whole runs."""
    count = scores.shape[-1]
    return np.sort(scores)[..., count // 4 : count - count // 4].mean(axis=-1)


def interval(scores: np.ndarray, statistic: Callable[[np.ndarray], np.ndarray]) -> tuple[float, float]:
    low, high = np.percentile(statistic(np.random.default_rng(0).choice(scores, (10_000, len(scores)))), [2.5, 97.5])
    return low, high


def difference(a: np.ndarray, b: np.ndarray) -> tuple[float, float, float]:
    """The mean of `a` less the mean of `b`, and the two ends of Welch's 95% interval for that."""
    gap, variances = a.mean() - b.mean(), np.array([x.var(ddof=1) / len(x) for x in (a, b)])
    if not variances.any():
        return gap, gap, gap
    freedom = variances.sum() ** 2 / (variances**2 / [len(a) - 1, len(b) - 1]).sum()
    reach = t_quantile(0.95, freedom) * math.sqrt(variances.sum())
    return gap, gap - reach, gap + reach


def t_quantile(share: float, freedom: float) -> float:
    """The t for which that share of Student's distribution lies between -t and t.

    With t = sqrt(freedom) * tan(angle), the angle's density is cos(angle)^(freedom - 1), which is summed here.
    """
    edges = np.linspace(0, math.pi / 2, 100_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(share, mass / mass[-1], edges[1:]))


def probability_of_beating(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Along the last axis, the share of pairs of seeds in which `a` is higher. A tie counts half."""
    return ((1 + np.sign(a[..., :, None] - b[..., None, :])) / 2).mean(axis=(-2, -1))


def pooled(arm: list[np.ndarray], baseline: list[np.ndarray]) -> dict[str, tuple]:
    """From each task's scores: three statistics over all tasks, each with the ends of its 95% interval.

    The bootstrap is stratified: it redraws seeds within each task (Agarwal et al. 2021, arXiv:2108.13264).
    """
    rng = np.random.default_rng(0)

    def statistics(ours: list[np.ndarray], theirs: list[np.ndarray]) -> dict[str, np.ndarray]:
        level, base = (interquartile_mean(np.concatenate(side, axis=-1)) for side in (ours, theirs))
        beats = np.mean([probability_of_beating(a, b) for a, b in zip(ours, theirs, strict=True)], axis=0)
        return {"level": level, "gain": level - base, "beats": beats}

    redrawn = statistics(*([rng.choice(task, (10_000, len(task))) for task in side] for side in (arm, baseline)))
    return {
        name: (float(value), *np.percentile(redrawn[name], [2.5, 97.5]).tolist())
        for name, value in statistics(arm, baseline).items()
    }
