"""Averages, spreads, rates and chances."""


def arithmetic_mean(values: list) -> float:
    return sum(values) / len(values)


assert arithmetic_mean([2, 4, 9]) == 5
assert arithmetic_mean([1, 2]) == 1.5


def mean_or_zero(samples):
    if len(samples) == 0:
        return 0
    return sum(samples) / len(samples)


assert mean_or_zero([]) == 0
assert mean_or_zero([3, 4]) == 3.5


def median_of_odd_sample(values):
    ordered = sorted(values)
    return ordered[len(ordered) // 2]


assert median_of_odd_sample([9, 1, 5]) == 5
assert median_of_odd_sample([7, 2, 8, 1, 4]) == 4


def sample_range(values: list) -> int:
    return max(values) - min(values)


assert sample_range([3, 9, 5]) == 6
assert sample_range([4, 4]) == 0


def midrange(values):
    return (min(values) + max(values)) / 2


assert midrange([2, 3, 10]) == 6
assert midrange([1, 4]) == 2.5


def sample_mode(values):
    return max(values, key=values.count)


assert sample_mode([1, 2, 2, 3]) == 2
assert sample_mode([5, 5, 9]) == 5


def population_variance(values):
    mean = sum(values) / len(values)
    squares = [(x - mean) ** 2 for x in values]
    return sum(squares) / len(values)


assert population_variance([2, 8]) == 9
assert population_variance([1, 3, 5, 7]) == 5


def deviation_from_variance(variance: float) -> float:
    return variance**0.5


assert deviation_from_variance(9) == 3
assert deviation_from_variance(25) == 5


def z_score(value, mean, deviation):
    return (value - mean) / deviation


assert z_score(15, 10, 2) == 2.5
assert z_score(4, 10, 3) == -2


def weighted_total(values, weights):
    total = 0
    for i in range(len(values)):
        total += values[i] * weights[i]
    return total


assert weighted_total([2, 3], [4, 5]) == 23
assert weighted_total([7], [3]) == 21


def geometric_mean_of_two(a, b):
    return (a * b) ** 0.5


assert geometric_mean_of_two(2, 8) == 4
assert geometric_mean_of_two(4, 9) == 6


def percent_change(old: float, new: float) -> float:
    change = new - old
    return 100 * change / old


assert percent_change(50, 75) == 50
assert percent_change(80, 70) == -12.5


def percent_of_total(part, total):
    return 100 * part / total


assert percent_of_total(1, 8) == 12.5
assert percent_of_total(30, 60) == 50


def complement_probability(p: float) -> float:
    return 1 - p


assert complement_probability(0.25) == 0.75
assert complement_probability(1) == 0


def joint_probability(p, q):
    """Return the chance of two independent events."""
    return p * q


assert joint_probability(0.5, 0.25) == 0.125
assert joint_probability(1, 0.5) == 0.5


def union_probability(p, q, both):
    return p + q - both


assert union_probability(0.5, 0.5, 0.25) == 0.75
assert union_probability(0.25, 0.5, 0) == 0.75


def expected_successes(trials, probability):
    return trials * probability


assert expected_successes(10, 0.5) == 5
assert expected_successes(12, 0.25) == 3


def success_rate(successes: int, failures: int) -> float:
    trials = successes + failures
    return successes / trials


assert success_rate(3, 1) == 0.75
assert success_rate(2, 6) == 0.25


def squared_error(actual, predicted):
    return (actual - predicted) ** 2


assert squared_error(5, 2) == 9
assert squared_error(1, 5) == 16


def relative_error(measured, actual):
    return abs(measured - actual) / actual


assert relative_error(10, 8) == 0.25
assert relative_error(2, 4) == 0.5


def count_above_mean(values):
    mean = sum(values) / len(values)
    return len([x for x in values if x > mean])


assert count_above_mean([1, 2, 3]) == 1
assert count_above_mean([1, 8, 9]) == 2


def center_sample(values, mean):
    """Subtract the mean from every value."""
    return [x - mean for x in values]


assert center_sample([1, 5], 3) == [-2, 2]
assert center_sample([4], 4) == [0]


def min_max_scale(value, low, high):
    span = high - low
    return (value - low) / span


assert min_max_scale(15, 10, 30) == 0.25
assert min_max_scale(8, 2, 8) == 1


def interquartile_range(q1: float, q3: float) -> float:
    return q3 - q1


assert interquartile_range(3, 10) == 7
assert interquartile_range(20, 45) == 25


def is_outlier(value, low, high):
    return value < low or value > high


assert is_outlier(1, 1, 9) is False
assert is_outlier(9, 1, 9) is False
assert is_outlier(10, 1, 9) is True


def confidence_bounds(mean, margin):
    return (mean - margin, mean + margin)


assert confidence_bounds(10, 2) == (8, 12)
assert confidence_bounds(5, 3) == (2, 8)


def degrees_of_freedom(sample_size: int) -> int:
    return sample_size - 1


assert degrees_of_freedom(10) == 9
assert degrees_of_freedom(4) == 3


def relative_frequencies(counts):
    total = sum(counts)
    return [count / total for count in counts]


assert relative_frequencies([1, 3]) == [0.25, 0.75]
assert relative_frequencies([5]) == [1]


def trimmed_sum(values: list) -> int:
    """Leave out the lowest and the highest value."""
    return sum(values) - min(values) - max(values)


assert trimmed_sum([1, 4, 5, 9]) == 9
assert trimmed_sum([2, 3, 7]) == 3


def pair_count(n):
    """Count the ways to choose two of n things."""
    return n * (n - 1) // 2


assert pair_count(4) == 6
assert pair_count(5) == 10
