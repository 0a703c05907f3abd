import itertools
import math
import random
from fractions import Fraction
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxagent.evals.statistics import sign_flip_p
from ctxagent.evals.tasks.making.search import MIX
from ctxagent.store.records import write_record
from ctxagent.training.nightly import promotion
from ctxagent.training.nightly.curriculum import choose_tasks, lack_of_headroom, next_mix
from ctxagent.training.nightly.promotion import Paired
from ctxagent.training.nightly.results import PolicyResults, Round
from ctxagent.training.nightly.settings import PromotionConfig
from ctxagent.training.nightly.sign_flips import repeated_p

CONFIG = PromotionConfig()


def results(gained=0, lost=0, same=0, attempts=4):
    sides = [(0, 1)] * gained + [(1, 0)] * lost + [(0, 0)] * same
    return [Paired.of(str(n), [(a, b)] * attempts) for n, (a, b) in enumerate(sides)]


def one_night(units):
    look = {str(n): (each.wins, each.losses) for n, each in enumerate(units)}
    return promotion.pooled(promotion.compare(units, CONFIG), [look], CONFIG)


def standing(held_out, **guards):
    guards = {name: results(same=50) for name in promotion.LABELS if name != "held_out"} | guards
    comparisons = {name: promotion.compare(own, CONFIG) for name, own in guards.items() if own}
    return promotion.assess({"held_out": one_night(held_out), **comparisons}, CONFIG).standing


@given(st.lists(st.integers(-4, 4), min_size=1, max_size=8))
def test_the_p_value_is_that_of_counting_every_flip(steps):
    sums = [abs(sum(flips)) for flips in itertools.product(*((step, -step) for step in steps))]
    expected = sum(total >= abs(sum(steps)) for total in sums) / len(sums)
    assert sign_flip_p([Fraction(step, 4) for step in steps]) == pytest.approx(expected)


def test_what_would_pass_on_one_night_is_not_enough_for_thirty():
    assert standing(held_out=results(gained=9, same=41)) == "no_worse"
    assert standing(held_out=results(gained=CONFIG.least_functions, same=40)) == "better"


@pytest.mark.parametrize("seed", range(3))
def test_all_looks_together_reject_no_more_than_the_threshold_of_the_flipped_histories(seed):
    """Under the null hypothesis all flips of one history are equally likely, so their share is the error rate."""
    config, chance, names = PromotionConfig(alpha=0.5, nights=5), random.Random(seed), "abcdefg"
    nets = [list(itertools.accumulate(chance.randint(-9, 9) for _ in range(5))) for _ in names]
    ever, naive = [], []
    for signs in itertools.product((1, -1), repeat=len(names)):
        looks = [{f: sign * net[k] for f, sign, net in zip(names, signs, nets, strict=True)} for k in range(5)]
        ever.append(any(repeated_p(looks[: k + 1], lambda *_: True, config) <= config.threshold for k in range(5)))
        steps = [list(map(Fraction, look.values())) for look in looks]
        naive.append(any(sum(each) > 0 and sign_flip_p(each) / 2 <= config.threshold for each in steps))
    # The test draws its histories at random, which moves the share by about 0.007.
    assert config.threshold / 2 < fmean(ever) < config.threshold + 0.02 < fmean(naive)


def test_looks_without_the_evidence_for_a_promotion_cost_nothing():
    chance = random.Random(0)
    noise = [{str(n): chance.randint(-3, 3) for n in range(12)} for _ in range(29)]
    looks = [*noise, {str(n): 5 for n in range(10)} | {"10": 0, "11": 0}]
    assert repeated_p(looks, lambda look, _: look == 29, CONFIG) == pytest.approx(2**-10, rel=0.3)
    assert repeated_p(looks, lambda *_: True, CONFIG) > CONFIG.threshold


def test_each_night_is_a_look_that_keeps_the_retired_tasks():
    ours, theirs = PolicyResults("ours", 2), PolicyResults("theirs", 2)

    def store(results, name, **resolved):
        (folder := results.folder("held-out", 1).with_name(name)).mkdir()
        record = Round(results={task: (r, False) for task, r in resolved.items()}, units=dict.fromkeys(resolved, "f"))
        write_record(folder / "round.json", record)

    store(theirs, "00001-held-out-001", old=True, kept=False)
    store(theirs, "00001-held-out-002", kept=False)
    store(ours, "00001-held-out-001", old=False, kept=True)
    store(ours, "00002-held-out-001", kept=True, unmatched=True)
    assert ours.looks(theirs) == [{"f": (1, 1)}, {"f": (2, 1)}] and ours.earlier_nights() == 1


def test_a_best_version_with_more_evidence_takes_a_larger_lead_to_replace():
    assert [promotion.best_so_far("best", "new", 1.5, nights) for nights in (1, 8)] == ["new", "best"]
    assert promotion.best_so_far("best", "new", 3, 30) == promotion.best_so_far(None, "new", 0, 1) == "new"


@pytest.mark.parametrize("guard", ["general", "grounding", "probe"])
def test_a_gain_is_not_promoted_past_a_guard(guard):
    better = {"held_out": results(gained=30, same=20)}
    assert standing(**better, **{guard: results(lost=1, same=49)}) == "better"
    assert standing(**better, **{guard: results(lost=5, same=495)}) == "worse"  # Small, but significant.
    assert standing(**better, **{guard: results(lost=2, same=8, attempts=1)}) == "no_worse"  # Large, but may be noise.
    assert standing(**better, **{guard: results(gained=5, lost=6, same=39)}) == "no_worse"  # Too noisy to tell.
    assert standing(**better, **{guard: []}) == "no_worse"


@pytest.mark.parametrize("chances", [[(0.5, 0.5)] * 6, [(0.1, 0.9), (0.9, 0.1), (0.3, 0.3)] * 2, [(0.6, 0.5)] * 6])
def test_the_evidence_for_a_candidate_that_is_no_better_is_not_expected_to_grow(chances):
    """So it is a supermartingale over rounds, which is what makes it valid however often it is looked at."""
    outcomes = [{(1, 0): (1 - a) * b, (0, 1): a * (1 - b), (0, 0): a * b + (1 - a) * (1 - b)} for a, b in chances]
    expected = 0
    for results in itertools.product(*(each.items() for each in outcomes)):
        wins, losses = (sum(side) for side in zip(*(result for result, _ in results), strict=True))
        expected += math.prod(chance for _, chance in results) * promotion.evidence(9 + wins, 4 + losses)
    assert expected <= promotion.evidence(9, 4) + 1e-9


def test_nights_that_fall_short_alone_add_up():
    night = [(0, 1)] * 3 + [(1, 0)] * 2
    assert standing(held_out=[Paired.of(str(n), night) for n in range(20)]) == "no_worse"
    assert standing(held_out=[Paired.of(str(n), night * 5) for n in range(20)]) == "better"


def test_noise_seldom_makes_an_equal_candidate_worse():
    chance = random.Random(0)

    def measure():
        rates = (chance.betavariate(0.5, 0.5) for _ in range(20))
        return [Paired.of("", [[chance.random() < rate for _ in "ab"] for _ in range(2)]) for rate in rates]

    assert sum(standing(held_out=measure(), general=measure(), grounding=measure()) == "worse" for _ in range(60)) <= 5


def test_the_mix_moves_to_the_kinds_with_headroom():
    mix = next_mix(MIX, [{"procedural": (98, 100), "hidden": (50, 100), "history": (1, 100), "removal": (80, 100)}])
    assert sum(mix.values()) == pytest.approx(1) and mix["hidden"] == mix["combined"] > mix["removal"] > 0.1
    assert 0 < mix["procedural"] < 0.02 and 0 < mix["history"] < 0.02


def test_five_mixed_tasks_in_a_hundred_are_no_headroom():
    solved = {str(n): (2 if n < 5 else 4, 4) for n in range(100)}
    assert "always solves 95" in lack_of_headroom(solved)
    assert lack_of_headroom(solved | {str(n): (1, 4) for n in range(10)}) is None


def test_many_bugs_in_one_function_count_once():
    assert standing(held_out=promotion.by_unit(each._replace(unit="f") for each in results(gained=40))) == "no_worse"


def test_the_detectable_gain_is_detected_about_four_times_in_five():
    chance = random.Random(0)

    def night(gain):
        return [Paired.of("", [[chance.random() < p for p in (0.4, 0.4 + gain)]]) for _ in range(150)]

    gain = promotion.detectable_gain(night(0), CONFIG)
    assert 32 < sum(promotion.is_better(one_night(night(gain)), CONFIG) for _ in range(50)) < 48
    assert promotion.detectable_gain(results(same=9), CONFIG) is None


def test_the_detectable_gain_counts_every_task_of_a_function():
    chance = random.Random(0)

    def night(gain):
        tasks = (Paired.of(str(n // 4), [[chance.random() < p for p in (0.1, 0.1 + gain)]]) for n in range(120))
        return promotion.by_unit(tasks)

    gain = fmean(promotion.detectable_gain(night(0.2), CONFIG) for _ in range(10))
    assert 30 < sum(promotion.is_better(one_night(night(gain)), CONFIG) for _ in range(50)) < 50


def test_training_prefers_tasks_that_are_sometimes_solved_and_replays_some():
    kinds = {"mixed": (1, 4), "never": (0, 4), "always": (4, 4)}
    solved = {f"{age}-{kind}-{n}": kinds[kind] for age in ("new", "old") for kind in kinds for n in range(50)}
    tonight = [name for name in solved if name.startswith("new")]
    chosen = [name.rpartition("-")[0] for name in choose_tasks(solved, tonight, 20, 4, 0.25, random.Random(0))]
    assert {name: chosen.count(name) for name in chosen} == {"new-mixed": 12, "old-mixed": 4, "new-never": 4}
    assert len(choose_tasks(dict.fromkeys("abcdef", (0, 4)), "abc", 20, 4, 0.25, random.Random(0))) == 4


def test_a_version_that_the_probe_would_block_every_night_is_not_kept_as_the_best():
    def is_promising(probe):
        comparisons = {"held_out": one_night(results(gained=3, same=20)), "probe": promotion.compare(probe, CONFIG)}
        assert not comparisons["probe"].is_worse
        return promotion.is_promising(comparisons, CONFIG)

    assert is_promising(results(same=100, attempts=1))
    assert not is_promising(results(gained=8, lost=12, same=80, attempts=1))
