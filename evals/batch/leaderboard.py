"""Writing a batch out in the folder layout that the SWE-bench leaderboard takes, with secrets redacted."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ctxagent.agent.run_folder import PATCH_NAME
from ctxagent.common.errors import InputError
from ctxagent.common.files import make_private_folder, write_atomically
from ctxagent.common.redaction.redactor import Redactor
from ctxagent.evals.batch.folder import BatchFolder
from ctxagent.evals.importing.atif import to_atif
from ctxagent.evals.importing.record import Skipped
from ctxagent.evals.importing.sources import find_sources, read_sources
from ctxagent.store.evaluation import CHEATS, BatchInfo, Outcome
from ctxagent.store.redacted_runs import why_withheld
from ctxagent.store.secrets import users_redactor


class Submission(NamedTuple):
    """`tasks` counts all of the batch's, graded or not."""

    runs: int
    resolved: int
    tasks: int
    warnings: list[Skipped]


def write_submission(batch: BatchFolder, out: Path, progress: Callable[[int], None]) -> Submission:
    """Write each task's first attempt, since the leaderboard takes one prediction for a task."""
    info, redactor = batch.info(), users_redactor()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists, and is not an empty folder. Choose another --out.")
    first = [outcome for outcome in batch.outcomes() if outcome.attempt == 1]
    incomplete, refused = batch.unattempted()
    tasks = len({*incomplete, *(outcome.instance_id for outcome in [*first, *refused])})
    warnings = [Skipped(name, "it was never attempted") for name in incomplete]
    rows, resolved, model = [], 0, redactor.for_publishing(info.model)
    for done, outcome in enumerate(first, 1):
        folder, name = batch.attempt(outcome.instance_id, 1), outcome.instance_id
        patch = (folder / PATCH_NAME).read_bytes() if (folder / PATCH_NAME).exists() else b""
        _write_trajectory(folder, out / "trajs" / f"{name}.json", redactor)
        if problem := why_withheld(patch, redactor):
            warnings.append(Skipped(name, problem[0].lower() + problem[1:-1]))
            patch = b""
        elif patch:
            _write_logs(folder, patch, out / "logs" / name, redactor)
            resolved += outcome.status == "resolved"
        warnings += [Skipped(name, doubt) for doubt in filter(None, [_doubt(outcome)])]
        text = patch.decode(errors="surrogateescape")
        rows.append(json.dumps({"instance_id": name, "model_name_or_path": model, "model_patch": text}) + "\n")
        progress(done)
    if rows:
        _write(out / "all_preds.jsonl", "".join(rows))
        _write(out / "metadata.yaml", _metadata(info, model))
        _write(out / "README.md", f"# {_harness(info)} with {model}\n\nIt resolved {resolved} of {tasks} tasks.\n")
    return Submission(len(rows), resolved, tasks, warnings)


def _doubt(outcome: Outcome) -> str | None:
    if outcome.status in CHEATS:
        return "its patch passes the tests by cheating, and the leaderboard's own grader would count it as resolved"
    return None if outcome.is_graded else f"it was not graded ({outcome.status}), so run the batch again first"


def _write_trajectory(folder: Path, target: Path, redactor: Redactor) -> None:
    """A best-of-N attempt also holds the runs that lost, which are left out."""
    files = [str(file) for pattern in ("trajectory.jsonl", "*.traj.json") for file in folder.glob(pattern)]
    for run in read_sources(find_sources(files[:1])) if files else ():
        if not isinstance(run, Skipped):
            if why_withheld(run.patch.encode(errors="replace"), redactor):
                run.patch = ""
            _write(target, json.dumps(redactor.json_for_publishing(to_atif(run)), indent=1) + "\n")


def _write_logs(folder: Path, patch: bytes, target: Path, redactor: Redactor) -> None:
    write_atomically(make_private_folder(target) / PATCH_NAME, patch)
    for file in filter(Path.exists, (folder / "report.json", folder / "test_output.txt")):
        _write(target / file.name, redactor.for_publishing(file.read_text("utf-8", errors="replace")))


def _harness(info: BatchInfo) -> str:
    return "mini-swe-agent" if info.harness == "mini" else "ctxagent"


def _metadata(info: BatchInfo, model: str) -> str:
    """Only the submitter knows what is left empty here."""
    attempts = "2+" if info.settings.get("agent", {}).keys() & {"best_of", "tries"} else "1"
    return (
        f"info:\n  name: {json.dumps(f'{_harness(info)} + {model}')}\n  site:\n  report:\n  authors:\n"
        f"tags:\n  checked: false\n  model:\n    - {json.dumps(model)}\n  org:\n  os_model:\n  os_system:\n"
        f'  system:\n    attempts: "{attempts}"\n'
    )


def _write(path: Path, text: str) -> None:
    write_atomically(make_private_folder(path.parent) / path.name, text.encode(errors="replace"))
