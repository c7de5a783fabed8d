"""Judging a row by its nearest neighbours, by the angle between learned features."""

import numpy as np
from sklearn.preprocessing import normalize

from memorable.applications.labels.classes import judge_labels
from memorable.applications.labels.judgement import Judgement
from memorable.applications.neighbours import nearest, without_itself
from memorable.devices import Array

# On memorised digits, 3, 10 and 30 have an average precision of 0.96, 0.98 and 0.96.
_NEIGHBOURS = 10


def nearest_others(features: Array, present: Array) -> Array:
    """The positions ``(n, k)`` of the nearest other rows among those ``present``, nearest first."""
    features, pool = normalize(features), np.flatnonzero(present)
    distances, found = nearest(features[pool], features, _NEIGHBOURS + 1)
    return without_itself(distances, pool[found], np.arange(len(features)))[1]


def judge_by_votes(features: Array, codes: Array, classes: Array, present: Array) -> Judgement:
    """Score each label by those of its neighbours, of which the nearer count for more."""
    neighbours, rows = nearest_others(features, present), np.arange(len(codes))
    votes = np.full((len(codes), len(classes)), 0.5 / len(classes))
    np.add.at(votes, (rows[:, None], codes[neighbours]), np.linspace(1.5, 0.5, neighbours.shape[1]))
    # The features have seen the labels, so few rows seem to belong clearly to another class. Count
    # those whose label loses the vote and has fewer than half its usual votes.
    own, counts = votes[rows, codes], np.bincount(codes[present], minlength=len(classes))
    usual = np.bincount(codes, own * present, len(classes)) / counts.clip(min=1)
    outvoted = present & (votes.argmax(1) != codes) & (own < usual[codes] / 2)
    return judge_labels(np.log(votes), codes, classes, present, int(outvoted.sum()))
