"""Running a proof again on a commit that lacks the uncommitted changes with which the run began."""

import asyncio
import contextlib
from pathlib import Path

from ctxagent.agent.episode import Episode
from ctxagent.agent.gate.gate import Gate
from ctxagent.agent.proof.forks import Forks
from ctxagent.agent.proof.scratch import files_of_proof
from ctxagent.agent.proof.split import SplitPatch
from ctxagent.common.events import ignore
from ctxagent.sandbox.backends import open_backend
from ctxagent.sandbox.copying import copy_files
from ctxagent.sandbox.environments.changed_manifest import patched_environment
from ctxagent.sandbox.environments.recipe import choose_recipe
from ctxagent.sandbox.files import Change, Files, write_file
from ctxagent.sandbox.snapshot import Snapshot, built_snapshot
from ctxagent.store.config import Config
from ctxagent.store.trajectory import Proof
from ctxagent.store.trajectory_file import Trajectory


async def holds_on_commit(
    proof: Proof, run: Trajectory, snapshot: Snapshot, committed: Files, patched: Files, config: Config
) -> bool:
    """Whether the proof fails on the commit and passes with the patch.

    `committed` holds the commit's versions of the files that differ in the `snapshot`, and `patched` the patch's files
    as they stand on the new branch.
    """
    episode = Episode(Gate(snapshot, "", "off", revision=run.start.revision), config.agent)
    episode.replay(run.events)
    scratch, _ = files_of_proof(episode.gate, proof)
    timeout = max(config.agent.command_timeout, config.agent.max_command_timeout)

    def fill(tree: Path) -> None:
        copy_files(snapshot.root, [path for path in snapshot.paths if path not in committed], tree)
        for path, file in committed.items():
            if file:
                write_file(tree / path, file)

    with contextlib.ExitStack() as stack:
        key = snapshot.digest, [(path, file and (file.mode, file.sha256)) for path, file in sorted(committed.items())]
        commit = await asyncio.to_thread(built_snapshot, key, fill, source=snapshot.source, lasting=False)
        stack.callback(commit.close)
        commit = stack.enter_context(contextlib.closing(commit.with_history(snapshot.git.history)))
        backend = await asyncio.to_thread(open_backend, config.sandbox, config.environment.image)
        stack.callback(backend.close)
        environment = await backend.prepare(commit, choose_recipe(commit, config.environment, config.checks), ignore)
        stack.callback(environment.close)
        changes = [Change(path, commit.read(path), file) for path, file in patched.items()]
        patch = SplitPatch(commit, changes, proof.check_files)
        async with patched_environment(environment, patched, ignore) as with_patch:
            forks = Forks(environment, with_patch, patch=patch)
            before = await forks.run(proof.command, {**scratch, **patch.without(patch.fix)}, timeout, seed=proof.seed)
            after = await forks.run(proof.command, {**scratch, **patched}, timeout)
    return before.exit_code != 0 and after.exit_code == 0
