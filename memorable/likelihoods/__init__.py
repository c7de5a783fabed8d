"""Per-row losses and their derivatives. They know nothing of the model."""

from memorable.likelihoods.base import MASKED_LATENT, Expectations, Likelihood
from memorable.likelihoods.categorical import Bernoulli, Categorical, Softmax, categorical
from memorable.likelihoods.each_label import EachLabel
from memorable.likelihoods.gaussian import Gaussian
from memorable.likelihoods.log_link import Poisson, Tweedie
from memorable.likelihoods.smoothed import smoothed

__all__ = [
    "MASKED_LATENT",
    "Bernoulli",
    "Categorical",
    "EachLabel",
    "Expectations",
    "Gaussian",
    "Likelihood",
    "Poisson",
    "Softmax",
    "Tweedie",
    "categorical",
    "smoothed",
]
