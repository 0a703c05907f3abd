import itertools
import random
from fractions import Fraction
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxagent.evals.batch.summary import compare
from ctxagent.evals.statistics import paired_interval, pass_at, sign_flip_p, wilson_interval
from ctxagent.store.evaluation import Outcome


def test_wilson_against_known_values():
    assert wilson_interval(0.5, 100) == pytest.approx((0.4038, 0.5962), abs=1e-4)
    assert wilson_interval(0, 10) == pytest.approx((0, 0.2775), abs=1e-4)


@given(st.lists(st.booleans(), min_size=1, max_size=6), st.data())
def test_pass_at_k_is_the_mean_over_all_subsets(results, data):
    k = data.draw(st.integers(1, len(results)))
    assert pass_at(k, len(results), sum(results)) == pytest.approx(fmean(map(any, itertools.combinations(results, k))))


@given(st.lists(st.fractions(-1, 1, max_denominator=4), min_size=1, max_size=8))
def test_the_p_value_is_that_of_trying_every_sign(differences):
    totals = map(sum, itertools.product(*[(d, -d) for d in differences]))
    assert sign_flip_p(differences) == pytest.approx(fmean(abs(total) >= abs(sum(differences)) for total in totals))


def test_the_paired_interval_covers_the_truth():
    draws = random.Random(0)
    samples = (draws.choices([Fraction(1), Fraction(-1), Fraction(0)], [10, 5, 85], k=60) for _ in range(1000))
    assert 0.93 < fmean(low <= 0.05 <= high for low, high in map(paired_interval, samples)) < 0.99


def test_compare_pairs_tasks_and_leaves_out_those_without_a_verdict():
    def batch(statuses):
        return [Outcome(instance_id=f"t{number}", status=status) for number, status in enumerate(statuses)]

    result = compare(batch(["unresolved"] * 6 + ["resolved", "infrastructure"]), batch(["resolved"] * 8))
    assert (result["tasks"], result["left_out"], len(result["gained_ids"])) == (7, 1, 6)
    assert (result["difference"], result["p_value"]) == (pytest.approx(6 / 7), 2 / 2**6)
