"""Fits one curve to four data sets with SciPy. There is no model, only a value and a gradient.

roundel run -np 4 python examples/objective.py
"""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize

import roundel
import roundel.numpy as hvd

Array = NDArray[np.float64]

SIZES = 40_000, 10_000, 20_000, 10_000
START = np.array([1.0, 1.0, 0.0])


def load(number: int) -> tuple[Array, Array]:
    """In the place of reading a file: a noisy 2.5 exp(-1.3 t) + 0.5."""
    generator = np.random.default_rng(number)
    times = generator.uniform(0, number + 1, SIZES[number])
    return times, 2.5 * np.exp(-1.3 * times) + 0.5 + generator.normal(0, 0.1, len(times))


def misfit(x: Array, data: tuple[Array, Array]) -> tuple[float, Array]:
    (height, rate, floor), (times, values) = x, data
    decay = np.exp(-rate * times)
    errors = height * decay + floor - values
    slopes = np.stack([decay, -height * times * decay, np.ones_like(times)])
    return errors @ errors / 2, slopes @ errors


def fit() -> Array:
    objective = roundel.Objective(misfit, range(len(SIZES)), cost=SIZES, load=load)
    best: Array = minimize(objective, START, jac=True, method="L-BFGS-B").x
    return best


if __name__ == "__main__":
    height, rate, floor = fit()
    if hvd.rank() == 0:
        print(f"{height:.3f} exp(-{rate:.3f} t) + {floor:.3f}")
