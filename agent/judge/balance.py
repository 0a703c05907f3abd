"""Orders in which to show answers, and scores from which their places cancel out."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean

from ctxagent.store.judgement import Opinion

MOST_RANKED = 4


def rotations(items: list[int]) -> list[list[int]]:
    return [items[start:] + items[:start] for start in range(len(items))]


def pairwise_orders(count: int) -> list[list[int]]:
    """Pair each answer with its four neighbours in a ring, in both orders. Up to five, that is everyone."""
    pairs = {(first, (first + step) % count) for first in range(count) for step in (-2, -1, 1, 2)}
    return [[first, second] for first, second in sorted(pairs) if first != second]


def ranking_orders(count: int) -> list[list[int]]:
    """List orders in which each answer takes every place equally often, and any two that meet do so both ways."""
    orders = [order[:MOST_RANKED] for order in rotations(list(range(count)))] if count > 1 else []
    return orders + [order[::-1] for order in orders if count > MOST_RANKED]


def win_shares(count: int, opinions: Iterable[Opinion]) -> list[float | None]:
    """Score each answer by its share of wins, among the pairs that have a verdict in both orders.

    A judge that goes by place therefore gives ties.
    """
    earlier_won: dict[tuple[int, int], list[bool]] = defaultdict(list)
    for opinion in opinions:
        if order := opinion.order:
            for earlier, later in itertools.combinations(opinion.shown, 2):
                earlier_won[earlier, later].append(order.index(earlier) < order.index(later))
    shares: list[list[float]] = [[] for _ in range(count)]
    for (own, other), wins in earlier_won.items():
        if losses := earlier_won.get((other, own)):
            shares[own].append((fmean(wins) + 1 - fmean(losses)) / 2)
    return [round(fmean(own), 6) if own else None for own in shares]
