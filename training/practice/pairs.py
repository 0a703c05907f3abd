"""Short pairs that a tiny model can learn from: the broken function, against the most similar other broken one.

Matching names solves them. They exercise the selection loss, and say little about reading real runs.
"""

import re
from collections.abc import Iterator

from ctxagent.store.pair import Pair, Provenance
from ctxagent.store.task import Task
from ctxagent.training.practice.tasks import broken_function, changed_line, function_name

NEAR_MISSES = 2


def practice_pairs(tasks: list[Task]) -> Iterator[Pair]:
    """`tasks` are of one split, so no function is on either side in two splits."""
    sources = {task.instance_id: broken_function(task) for task in tasks}
    words = {name: set(re.findall("[a-z]+", source)) for name, source in sources.items()}
    for task in tasks:
        assert task.origin
        own = words[task.instance_id]
        others = {function_name(other): other for other in tasks if function_name(other) != function_name(task)}
        likeness = {name: len(own & theirs) / len(own | theirs) for name, theirs in words.items()}
        for other in sorted(others.values(), key=lambda other: -likeness[other.instance_id])[:NEAR_MISSES]:
            yield Pair(
                id=f"{task.instance_id}/{other.instance_id}",
                kind="practice",
                query=task.problem_statement,
                answer=(changed_line(task) or ("", ""))[1].strip(),
                supporting=sources[task.instance_id],
                near_miss=sources[other.instance_id],
                supporting_from=Provenance(repo=task.repo, task=task.instance_id),
                near_miss_from=Provenance(repo=other.repo, task=other.instance_id),
                split=task.origin.split,
            )
