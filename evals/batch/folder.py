"""A batch's folder: one sub-folder for each attempt, and the official files at the top."""

import json
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ctxagent.agent.run_folder import PATCH_NAME
from ctxagent.common.errors import InputError
from ctxagent.common.files import replacing, write_atomically
from ctxagent.store.evaluation import CHEATS, BatchInfo, Outcome
from ctxagent.store.resumed_settings import first_difference

OUTCOME_NAME = "outcome.json"
MINI_TRAJECTORY_NAME = "mini.traj.json"


class BatchFolder:
    def __init__(self, root: Path) -> None:
        self.root = root

    def attempt(self, instance_id: str, number: int) -> Path:
        return self.root / "attempts" / instance_id / str(number)

    def begin(self, info: BatchInfo) -> None:
        """Record the model and settings, or refuse to resume with others: a score must come from one set."""
        path = self.root / "batch.json"
        if not path.exists():
            write_atomically(path, info.model_dump_json(indent=2).encode())
            return
        earlier, now = self.info().model_dump(), info.model_dump()
        if now["settings"].get("model", {}).get("actions") == "text":  # The first release did not record a policy's.
            earlier["settings"].setdefault("model", {}).setdefault("actions", "text")
        if difference := first_difference(earlier, now):
            key, value = difference
            raise InputError(
                f"{self.root} holds a batch with another `{key.removeprefix('settings.')}` "
                f"({value}). Pass the same options to resume it, or choose another --out."
            )

    def info(self) -> BatchInfo:
        try:
            return BatchInfo.model_validate_json((self.root / "batch.json").read_bytes())
        except (OSError, ValidationError):
            raise InputError(
                f"{self.root} holds no batch that this release can read. Give an `eval swebench --out` folder."
            ) from None

    def outcome(self, instance_id: str, number: int) -> Outcome | None:
        return read_outcome(self.attempt(instance_id, number) / OUTCOME_NAME)

    def outcomes(self) -> list[Outcome]:
        self.info()
        return list(filter(None, map(read_outcome, sorted(self.root.glob(f"attempts/*/*/{OUTCOME_NAME}")))))

    def unattempted(self) -> tuple[list[str], list[Outcome]]:
        """Read from the last summary what has no folder: tasks not reached, and rows refused."""
        try:
            summary = json.loads((self.root / "summary.json").read_bytes())
            problems = [Outcome.model_validate(problem) for problem in summary["problems"]]
            incomplete = list(summary["incomplete_ids"])
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return [], []  # It is about to be written anew.
        refused = [p for p in problems if p.status == "malformed" and not self.attempt(p.instance_id, 1).is_dir()]
        return incomplete, refused

    def save(self, outcome: Outcome) -> None:
        path = self.attempt(outcome.instance_id, outcome.attempt) / OUTCOME_NAME
        write_atomically(path, json.dumps(outcome.model_dump()).encode())

    def write_json(self, name: str, value: object) -> None:
        write_atomically(self.root / name, json.dumps(value, indent=2).encode() + b"\n")

    def write_official_files(self, ids: list[str], outcomes: list[Outcome], number: int, model: str) -> None:
        """Write `predictions.jsonl` and `report.json`, or `predictions.2.jsonl` and so on for later attempts."""
        suffix = "" if number == 1 else f".{number}"
        own = [outcome for outcome in outcomes if outcome.attempt == number]
        with replacing(self.root / f"predictions{suffix}.jsonl") as file:
            for outcome in own:
                path = self.attempt(outcome.instance_id, number) / PATCH_NAME
                patch = path.read_bytes().decode(errors="surrogateescape") if path.exists() else ""
                row = {"instance_id": outcome.instance_id, "model_name_or_path": model, "model_patch": patch}
                file.write(json.dumps(row) + "\n")
        self.write_json(f"report{suffix}.json", _official_report(ids, own))


def _official_report(ids: list[str], outcomes: list[Outcome]) -> dict[str, Any]:
    """Group outcomes as the official harness does, where a patch that does not apply or hangs is an error."""
    statuses = {
        "completed": ("resolved", "unresolved", *CHEATS),
        "resolved": ("resolved",),
        "unresolved": ("unresolved", *CHEATS),
        "empty_patch": ("empty_patch",),
        "infra_failure": ("infrastructure", "image_missing"),
        "ambiguous_failure": (),
        "error": ("patch_failed", "test_timeout", "infrastructure", "image_missing", "malformed"),
    }
    groups = {name: sorted(o.instance_id for o in outcomes if o.status in among) for name, among in statuses.items()}
    groups["submitted"] = sorted(outcome.instance_id for outcome in outcomes)
    return {
        "total_instances": len(ids),
        **{f"{name}_instances": len(members) for name, members in groups.items()},
        **{f"{name}_ids": members for name, members in groups.items()},
        "incomplete_ids": sorted(set(ids) - set(groups["submitted"])),
        "failure_reasons": {o.instance_id: o.status for o in outcomes if o.status in (*statuses["error"], *CHEATS)},
        "schema_version": 2,
    }


def read_outcome(path: Path) -> Outcome | None:
    try:
        return Outcome.model_validate(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return None
    except ValueError:
        raise InputError(
            f"{path} cannot be read by this release. Upgrade ctxagent, or remove it to run it again."
        ) from None
