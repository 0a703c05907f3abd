"""Which real runs tonight imitates. They have no hidden tests, so a user's verdict or the judge's stands in."""

import random
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from ctxagent.agent.events import Event, Notice
from ctxagent.store.chosen import Chosen
from ctxagent.store.config import Config
from ctxagent.store.registry import Registry
from ctxagent.store.trajectory_file import read_trajectory
from ctxagent.training.judging.distil import choose_runs
from ctxagent.training.nightly.curriculum import with_replay
from ctxagent.training.nightly.folder import NightFolder
from ctxagent.training.nightly.real_runs import kept_runs, verdicts
from ctxagent.training.nightly.tonight import Tonight


async def runs_to_imitate(tonight: Tonight) -> list[Chosen]:
    """A run is new until a night in tonight's lineage has imitated it. Then it is only replayed beside newer ones."""
    folder, said, replay = tonight.folder, verdicts(tonight), tonight.settings.nightly.replay
    runs = kept_runs([*folder.earlier(), folder])
    imitated = {name for night in _nights_behind(tonight.record.parent) for name in night.memo().imitated}
    accepted = [Chosen(run=str(run), by="feedback") for run in runs if said.get(run.name) == "accept"]
    new = [chosen for chosen in accepted if Path(chosen.run).name not in imitated]
    tonight.count(accepted_runs=len(new))
    old = [chosen for chosen in accepted if chosen not in new]
    folder.note(imitated=[Path(chosen.run).name for chosen in new])
    replayed = with_replay([], old, round(len(new) * replay), replay, random.Random(tonight.seed))
    unlabelled = [run for run in kept_runs([folder]) if run.name not in said]
    return (
        new + replayed + (await _judged(tonight, unlabelled) if tonight.settings.nightly.judge and unlabelled else [])
    )


def _nights_behind(policy: str | None) -> Iterator[NightFolder]:
    while policy:
        lineage = Registry().lineage(policy)
        if lineage.night:
            yield NightFolder(lineage.night)
        policy = lineage.parent


async def _judged(tonight: Tonight, runs: list[Path]) -> list[Chosen]:
    """The best run on each issue, if it is good enough. By default the served policy judges."""
    settings, issues = tonight.settings, defaultdict(list)
    for run in runs:
        start = read_trajectory(run).start
        issues[start.tree, start.issue].append(run)

    def show(event: Event) -> None:
        if isinstance(event, Notice):
            (tonight.status if event.transient else tonight.note)(event.text)

    async with tonight.host.sampling(tonight.model(tonight.record.incumbent), settings.model) as model:
        chosen = await choose_runs(list(issues.values()), Config(model=model, judge=settings.judge), show)
    tonight.count(runs_chosen_by_the_judge=len(chosen))
    return chosen
