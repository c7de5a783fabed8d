"""Each row's nearest neighbours, by the angle between learned features."""

import numpy as np
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

from memorable.applications.labels.classes import judge_labels
from memorable.applications.labels.judgement import Judgement
from memorable.devices import Array

_NEIGHBOURS = 10
# Neighbours are sought among about this many rows, so that the cost is linear in the rows.
_MOST_ROWS, _LEAST_OF_A_CLASS = 10_000, 100


def nearest(features: Array, present: Array, codes: Array | None) -> Array:
    """The positions ``(n, k)`` of the nearest other rows among those ``present``, nearest first."""
    features, pool = normalize(features), np.flatnonzero(present)
    if len(pool) > _MOST_ROWS:
        groups = np.zeros(len(pool), int) if codes is None else codes[pool]
        chance = np.maximum(_MOST_ROWS / len(pool), _LEAST_OF_A_CLASS / np.bincount(groups)[groups])
        pool = pool[np.random.default_rng(0).random(len(pool)) < chance]
    search = NearestNeighbors(n_neighbors=min(_NEIGHBOURS + 1, len(pool))).fit(features[pool])
    found = pool[search.kneighbors(features, return_distance=False)]
    itself_last = np.argsort(found == np.arange(len(found))[:, None], axis=1, kind="stable")
    return np.asarray(np.take_along_axis(found, itself_last[:, :-1], 1))


def judge_by_votes(features: Array, codes: Array, classes: Array, present: Array) -> Judgement:
    """Score each label by those of its neighbours, of which the nearer count for more."""
    neighbours, rows = nearest(features, present, codes), np.arange(len(codes))
    votes = np.full((len(codes), len(classes)), 0.5 / len(classes))
    np.add.at(votes, (rows[:, None], codes[neighbours]), np.linspace(1.5, 0.5, neighbours.shape[1]))
    # The features have seen the labels, so few rows seem to belong clearly to another class. Count
    # those whose label loses the vote and has fewer than half its usual votes.
    own, counts = votes[rows, codes], np.bincount(codes[present], minlength=len(classes))
    usual = np.bincount(codes, own * present, len(classes)) / counts.clip(min=1)
    outvoted = present & (votes.argmax(1) != codes) & (own < usual[codes] / 2)
    return judge_labels(np.log(votes), codes, classes, present, int(outvoted.sum()))
