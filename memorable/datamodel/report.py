"""What a fitted datamodel shows: its weights in the user's shapes, and their held-out check."""

import dataclasses
import warnings
from typing import Any

import numpy as np

from memorable.datamodel.budget import UnbiasedForecast
from memorable.datamodel.running.progress import Progress
from memorable.datamodel.weights.tally import Estimate, Tally
from memorable.devices import Array
from memorable.exceptions import UnreliableScoresWarning
from memorable.memory import chunks
from memorable.ranking import mean_rank_correlation

# A warning is due when the weights explain less than this share of what could be explained.
_POOR_ADDITIVITY = 0.5


def predict_outputs(weights: Array, tally: Tally, masks: Array, unknown: float = np.nan) -> Array:
    """From the centre. Where a mask moves a candidate that has no weight, add ``unknown``."""
    offsets, stuck = masks - tally.mask_sum / tally.n_subsets, np.isnan(weights[0])
    stuck = stuck.reshape(len(stuck), -1).any(1)
    centre = tally.output_sum[: tally.columns.n_asked] / tally.n_subsets
    result = np.empty((len(masks), len(weights), *weights.shape[2:]))
    for part in chunks(len(weights), weights[0].size):
        known = np.nan_to_num(weights[part]) if stuck.any() else weights[part]
        result[:, part] = np.tensordot(offsets, known, axes=(1, 1))
    result += centre.reshape(result.shape[1:])
    result[offsets[:, stuck].any(1)] += unknown
    return result


def weight_attributes(
    done: Progress, estimate: Estimate, width: int, selves: Array | None, inclusion_prob: float
) -> dict[str, Any]:
    """The fitted attributes that hold the weights, or sum them up; ``width`` columns to a row."""
    columns, n_candidates = done.tally.columns, estimate.weights.shape[1]
    weights, errors = (
        each if width == 1 else each.reshape(-1, width, n_candidates).transpose(0, 2, 1)
        for each in (estimate.weights, estimate.errors)
    )
    omega, forecast = done.held.omega(columns, estimate, inclusion_prob), estimate.forecast
    if isinstance(forecast, UnbiasedForecast) and omega > 0:
        forecast = dataclasses.replace(forecast, omega=omega)
    none = np.zeros((1, n_candidates), dtype=bool)
    found = {
        "weights_": weights,
        "weights_se_": errors,
        "intercept_": predict_outputs(weights, done.tally, none)[0],
        "omega_": omega,
        "_forecast": forecast,
    }
    if selves is not None:
        own, entries = np.zeros(columns.n_asked), columns.own_entries()
        own[entries[0]] = estimate.weights[entries]
        own = np.r_[own, estimate.own_weights].reshape(-1, *weights.shape[2:])
        found["self_influence_"] = own[selves]
    return found


def check_attributes(done: Progress, weights: Array, guide: Array | None) -> dict[str, Any]:
    """The fitted attributes that come from the held-out subsets. It warns if they are poor."""
    held = done.held
    shaped = predict_outputs(weights, done.tally, held.masks, unknown=0.0)
    predicted = shaped.reshape(held.retrained.shape)
    additivity, ceiling = held.r_squared(predicted)
    if additivity < _POOR_ADDITIVITY * max(ceiling, 0):
        warnings.warn(
            f"Additivity is poor: the weights predict held-out subsets with R² = "
            f"{additivity:.2f}, where the noise between runs allows {ceiling:.2f}. "
            f"Either {done.tally.n_subsets:,} subsets are too few for {weights.shape[1]:,} "
            "candidates (see subsets_needed), or the rows' effects do not add up; a larger "
            "base set helps with both.",
            UnreliableScoresWarning,
            stacklevel=4,
        )
    alone = np.nan if guide is None else mean_rank_correlation(held.masks @ guide.T, held.retrained)
    return {
        "validation_masks_": held.masks.copy(),
        "validation_predicted_": shaped,
        "validation_retrained_": held.retrained.reshape(shaped.shape).copy(),
        "lds_": mean_rank_correlation(predicted, held.retrained),
        "prior_lds_": alone,
        "additivity_": additivity,
    }
