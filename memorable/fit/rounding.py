"""How large an error must be to be more than rounding."""

import numpy as np

from memorable.devices import Array
from memorable.likelihoods import Likelihood

# The linear solvers keep their error under this share of the spread of the targets.
_SOLVED = 1e-10
# A deviance is a difference of large terms, so its root keeps half the digits; iterations too.
_ITERATED = 1e-6


def rounding_error(likelihood: Likelihood, target: Array) -> Array:
    """``(C,)``: the error in the latent that a perfect model of these targets may still show."""
    if not likelihood.quadratic:
        return np.full(target.shape[1], _ITERATED)
    with np.errstate(over="ignore"):
        single = (target == target.astype(np.float32)).all(0)
    # Targets that float32 holds exactly were rounded to it, unless they are short anyway.
    single &= (target * 256 != (target * 256).round()).any(0)
    unit = np.where(single, 2 * np.finfo(np.float32).eps, 16 * np.finfo(np.float64).eps)
    return np.asarray(_SOLVED * target.std(0) + unit * abs(target).mean(0))
