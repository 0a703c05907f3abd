"""Consistency Majority Voting."""

from collections.abc import Sequence
from typing import NamedTuple

LOSERS = 2


class Vote(NamedTuple):
    score: float
    text: str
    by: str


def consensus(votes: Sequence[Vote], voters: int) -> tuple[Vote, list[Vote]] | None:
    """Equal scores form clusters. The winner is from one that holds most `voters`, and the losers from the smallest.

    Of equally small clusters, those furthest from the winner lose first.
    """
    clusters: dict[float, list[Vote]] = {}
    for vote in votes:
        clusters.setdefault(vote.score, []).append(vote)
    largest = max(clusters.values(), key=len, default=[])
    if 2 * len(largest) <= voters:
        return None
    winner = sorted(largest, key=lambda vote: len(vote.text))[len(largest) // 2]  # Neither the tersest nor the longest.
    others = [vote for vote in votes if vote.score != winner.score]
    others.sort(key=lambda vote: (len(clusters[vote.score]), -abs(vote.score - winner.score)))
    return winner, others[:LOSERS]
