"""Which real runs tonight imitates. They have no hidden tests, so a user's verdict stands in."""

import random
from pathlib import Path

from ctxagent.store.chosen import Chosen
from ctxagent.training.nightly.curriculum import with_replay
from ctxagent.training.nightly.real_runs import kept_runs, verdicts
from ctxagent.training.nightly.tonight import Tonight


async def runs_to_imitate(tonight: Tonight) -> list[Chosen]:
    """Each is new once. After that it comes back only as replay beside newer ones."""
    folder, said, replay = tonight.folder, verdicts(tonight), tonight.settings.nightly.replay
    runs = kept_runs([*folder.earlier(), folder])
    imitated = {name for night in folder.earlier() for name in night.memo().imitated}
    accepted = [Chosen(run=str(run), by="feedback") for run in runs if said.get(run.name) == "accept"]
    new = [chosen for chosen in accepted if Path(chosen.run).name not in imitated]
    tonight.count(accepted_runs=len(new))
    old = [chosen for chosen in accepted if chosen not in new]
    folder.note(imitated=[Path(chosen.run).name for chosen in new])
    replayed = with_replay([], old, round(len(new) * replay), replay, random.Random(tonight.seed))
    return new + replayed
