"""Ranking the training rows by how likely their label or target is to be wrong."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from scipy.stats import norm
from torch import Tensor

from memorable.devices import CPU, Array, to_numpy, to_tensor
from memorable.estimators.unwrap import Subject, by_position, unwrap
from memorable.fit import Fit
from memorable.fit.removal import loo_step
from memorable.ranking import top_rows
from memorable.validation import check_number

if TYPE_CHECKING:
    import pandas as pd

WRONG, RARE, ORDINARY = "probably wrong", "rare but right", "ordinary"

# By default, a label is probably wrong once another class is this many times as likely.
_ODDS = 3
# The chance that normal noise alone gets any of a regressor's rows called probably wrong.
_FALSE_ALARM = 0.05
# A row is rare past this multiple of the mean leverage: the classical 3p/n.
_RARE = 3
# Errors this small next to the fit's own values are rounding.
_ROUNDING = 1e-10


def find_label_issues(
    estimator: Any, X: Any = None, y: Any = None, *, threshold: float | None = None
) -> "pd.DataFrame":
    """Rank the training rows by how strongly the other rows contradict their label or target.

    It takes one fit and no folds. The score uses each row's leave-one-out prediction, and is
    discounted where that prediction is uncertain, so that a rare row is not taken for a wrong one.
    Read more in the :ref:`guide <label_issues>`.

    Parameters
    ----------
    estimator : estimator or Pipeline
        One of this package's models, or a Pipeline or search that ends in one. If it is not
        fitted, a clone is fitted on ``X`` and ``y``.
    X, y : array-like, default=None
        The training rows and their labels or targets. A fitted Pipeline needs ``X`` only to know
        the index of your DataFrame.
    threshold : float, default=None
        The score past which a row is probably wrong. By default it is ``log(3)`` for a classifier.
        For a regressor it is the value that normal noise passes, on any row, in 5% of data sets.

    Returns
    -------
    table : DataFrame
        Every training row, the most suspect first, under the index of your DataFrame.
        ``table.attrs["threshold"]`` is the threshold that was used. The columns:

        row
            The position in ``X``.
        given_label, suggested_label
            The label or target, and what the other rows predict. Several targets are numbered.
        score
            For a classifier, the log-odds of the likeliest other class against the given one. For
            a regressor, the size of the error in robust standard deviations. NaN, with a warning,
            for a row that no other row says anything about.
        verdict
            ``"probably wrong"`` past the threshold: these are the rows to look at. Otherwise
            ``"rare but right"`` where leverage is over three times its mean, or ``"ordinary"``.
        residual, leverage
            As from ``memorability``.
        loo_unreliable
            Whether the row moves its own fit so far that the size of its score is rough.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from memorable import MemorableLogistic, find_label_issues
    >>> X, y = load_iris(return_X_y=True)
    >>> y[7] = 2  # a wrong label
    >>> table = find_label_issues(MemorableLogistic(), X, y)
    >>> table.loc[table.verdict == "probably wrong", ["given_label", "suggested_label"]]
       given_label  suggested_label
    7            2                0
    """
    check_number("threshold", threshold, also=[None])
    return rank_labels(unwrap(estimator, X, y), threshold)


def rank_labels(subject: Subject, threshold: float | None = None) -> "pd.DataFrame":
    """The table of ``find_label_issues``."""
    fit = subject.fit
    fit.warn_if_undefined()
    if fit.likelihood.classifies:
        scores, suggested = _rival_log_odds(fit)
        default = math.log(_ODDS)
    else:
        scores, suggested = _standard_errors(fit), loo_step(fit, "predict")
        default = float(norm.isf(_FALSE_ALARM / (2 * suggested.size)))
    threshold = default if threshold is None else float(threshold)
    rare = (fit.leverage > _RARE * fit.leverage[subject.present].mean()) | np.isnan(scores)
    columns = {
        "given_label": fit.data.y,
        "suggested_label": suggested,
        "score": scores,
        "verdict": np.select([scores > threshold, rare], [WRONG, RARE], ORDINARY),
        "residual": fit.memorability("residual"),
        "leverage": fit.leverage,
        "loo_unreliable": fit.unreliable,
    }
    table = by_position(subject.positions, subject.index, columns)
    table = table.iloc[top_rows(scores, len(scores))].copy()
    table.attrs["threshold"] = threshold
    return table


def _loo_variance(fit: Fit) -> Tensor:
    unseen = fit.unseen_variance(fit.rows)
    return fit.scores.loo_variance() + torch.as_tensor(unseen, device=CPU)


def _rival_log_odds(fit: Fit) -> tuple[Array, Array]:
    """The log-odds, averaged over their uncertainty by MacKay's rule; and the likeliest label."""
    logits, codes = to_numpy(fit.likelihood.logits(fit.scores.loo_latent)), fit.data.codes
    each = np.eye(logits.shape[1])
    rivals = np.where(each[codes] > 0, -np.inf, logits).argmax(1)
    contrast = each[rivals] - each[codes]
    variance = to_numpy(_loo_variance(fit))
    along = contrast[:, -variance.shape[1] :]  # two classes have one latent, the second's logit
    spread = np.einsum("nb,nbc,nc->n", along, variance, along).clip(min=0)
    scores = (contrast * logits).sum(1) / np.sqrt(1 + math.pi * spread / 8)
    return scores, np.asarray(fit.data.classes)[np.where(scores > 0, rivals, np.asarray(codes))]


def _standard_errors(fit: Fit) -> Array:
    """Each row's largest leave-one-out deviance residual, in units of its spread."""
    likelihood, latent = fit.likelihood, fit.scores.loo_latent
    target = to_tensor(fit.data.target, CPU)
    precision = likelihood.curvature(latent).diagonal(dim1=1, dim2=2)
    counts = not likelihood.quadratic
    deviance = likelihood.deviance(latent, target)[:, None] if counts else None
    squares = precision * (target - latent) ** 2 if deviance is None else deviance.clamp(min=0)
    variance = _loo_variance(fit).diagonal(dim1=1, dim2=2).clamp(min=0)
    weight = fit.weight
    present = weight > 0
    # Gaussian weights divide the noise, and each row is judged as one of the mean weight.
    typical = 1.0 if counts else float(weight[present].mean())
    errors = to_numpy((squares / (1 + typical * precision * variance)).sqrt())
    if np.isnan(errors[present]).all():
        return np.full(len(errors), np.nan)
    # Small counts have a median error near 0, and yet they are as noisy as Poisson says.
    least = 1.0 if counts else _ROUNDING * to_numpy(precision.sqrt() * target.abs())[present].max(0)
    spread = np.maximum(np.nanmedian(errors[present], axis=0) / norm.ppf(0.75), least)
    return np.asarray((errors / np.where(spread > 0, spread, 1)).max(1))
