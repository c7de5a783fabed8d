from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from memorable.datamodel.subsets import Sampler, Use, exposed_groups


def sampler(n=50, q=0.5, paired=False, repeats=1, groups=(), stream=Use.SUBSETS):
    return Sampler(7, stream, n, q, paired, repeats, groups)


def test_a_fifth_of_the_candidates_are_in_at_inclusion_prob_one_fifth():
    for paired in (False, True):
        shares = sampler(q=0.2, paired=paired).masks(0, 2000).mean((0, 2))
        assert_allclose(shares, 0.2, atol=0.005)


def test_a_draw_depends_on_its_index_alone():
    draws = sampler(paired=True, repeats=3, groups=(np.arange(2),))
    for whole, part in zip(draws.fits(0, 40), draws.fits(25, 40), strict=True):
        assert_array_equal(whole[25 * 6 :], part)


def test_a_pair_is_complementary_and_shares_its_seeds():
    masks, seeds = sampler(paired=True, repeats=3).fits(0, 10)
    masks, seeds = masks.reshape(10, 2, 3, -1), seeds.reshape(10, 2, 3)
    assert_array_equal(masks[:, 0], ~masks[:, 1])
    assert_array_equal(seeds[:, 0], seeds[:, 1])
    assert len(np.unique(seeds)) == 30


def test_held_out_subsets_and_seeds_are_not_those_of_the_estimate():
    used, held = (sampler(stream=s).fits(0, 100) for s in (Use.SUBSETS, Use.VALIDATION))
    assert len(np.unique(np.r_[used[0], held[0]], axis=0)) == 200
    assert not np.intersect1d(used[1], held[1]).size


def test_redrawing_gives_the_distribution_given_that_the_class_is_present():
    masks = sampler(n=3, q=0.3, groups=(np.arange(3),)).masks(0, 6000)[:, 0]
    for pattern in product([False, True], repeat=3):
        chance = any(pattern) * np.where(pattern, 0.3, 0.7).prod() / (1 - 0.7**3)
        assert (masks == pattern).all(1).mean() == pytest.approx(chance, abs=0.015)


def test_only_classes_without_a_weighted_base_row_are_guarded():
    weight, codes = np.array([1, 1, 0, 1, 1, 0.0]), np.array([0, 1, 1, 1, 0, 1])
    groups = exposed_groups(weight, codes, np.arange(4))
    assert {code: rows.tolist() for code, rows in groups.items()} == {1: [1, 3]}
