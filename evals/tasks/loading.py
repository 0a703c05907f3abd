"""The tasks of a file or data set. They are read twice, to check and then to run them, and never all held."""

import fnmatch
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ValidationError

from ctxagent.common.errors import InputError
from ctxagent.common.records import updated
from ctxagent.evals.rows import SourceRow, read_rows
from ctxagent.evals.tasks.conventions import complete
from ctxagent.store.evaluation import Outcome
from ctxagent.store.records import is_newer
from ctxagent.store.task import Asset, ImageAssets, Task


@dataclass(frozen=True)
class Selection:
    """Which tasks to run. `patterns` are globs on ids, and `split` is one that `tasks make` assigns."""

    instances: Collection[str] = ()
    patterns: Collection[str] = ()
    split: str | None = None
    limit: int | None = None

    def admits(self, instance_id: str) -> bool:
        if not self.instances and not self.patterns:
            return True
        return instance_id in self.instances or any(fnmatch.fnmatchcase(instance_id, p) for p in self.patterns)


@dataclass
class TaskSet:
    """The selected tasks of a source. `parsers`, if given, are the `log_parser` names that can be graded."""

    source: str
    selection: Selection = field(default_factory=Selection)
    parsers: Collection[str] | None = None

    def check(self) -> tuple[list[str], list[Outcome]]:
        """The ids that will run, and the rows and `--instance` names that will not."""
        ids, problems = [], []
        for item in self._read():
            if isinstance(item, Task):
                ids.append(item.instance_id)
            else:
                problems.append(item)
        known = {*ids, *(problem.instance_id for problem in problems)}
        for name in self.selection.instances:
            if name not in known and len(ids) != self.selection.limit:
                detail = f"{self.source} has no task {name}. Check --instance and --tasks."
                problems.append(Outcome(instance_id=name, status="unknown_instance", detail=detail))
        return ids, problems

    def __iter__(self) -> Iterator[Task]:
        return (item for item in self._read() if isinstance(item, Task))

    def _read(self) -> Iterator[Task | Outcome]:
        places: dict[str, str] = {}
        for row in read_rows(self.source):
            if isinstance(nested := row.fields.get("instance"), dict):  # SkyRL's layout.
                row = row._replace(fields=nested)
            name = str(row.fields.get("instance_id") or "")
            if len(places) == self.selection.limit:
                return
            if name and not self.selection.admits(name):
                continue
            task = self._parse(row)
            if isinstance(task, str):
                yield Outcome(instance_id=name or row.place, status="malformed", detail=f"{row.place}: {task}.")
            elif name in places:
                detail = f"{row.place} repeats the id of {places[name]}, and is left out."
                yield Outcome(instance_id=name, status="duplicate_id", detail=detail)
            elif not self.selection.split or (task.origin and task.origin.split == self.selection.split):
                places[name] = row.place
                yield task

    def _parse(self, row: SourceRow) -> Task | str:
        if row.problem:
            return row.problem
        if is_newer(row.fields, "format"):
            raise InputError(f"{row.place} has a newer format than this release reads. Upgrade ctxagent.")
        try:
            task = Task.model_validate(complete(row.fields))
        except ValidationError as error:
            problems = [(".".join(map(str, problem["loc"])), problem["msg"]) for problem in error.errors()]
            return "; ".join(f"`{name}`: {said}" if name else said for name, said in problems).replace(
                "Value error, ", ""
            )
        except (ValueError, TypeError):
            return "`FAIL_TO_PASS` and `PASS_TO_PASS` must be lists of test names"
        if self.parsers is not None and task.log_parser not in self.parsers:
            return f"`log_parser`: swebench has no parser `{task.log_parser}`"
        path, hidden, file = self._locate(task.path), task.hidden_files, Path(self.source).expanduser().resolve()
        if path and file.is_relative_to(path):  # The task file holds the answers.
            hidden = [*hidden, str(file.relative_to(path))]
        assets = self._locate_assets(task.image_assets)
        return updated(task, path=path, sdist=self._locate(task.sdist), image_assets=assets, hidden_files=hidden)

    def _locate_assets(self, assets: ImageAssets) -> ImageAssets:
        def located(asset: Asset) -> Asset:
            return asset if "://" in asset.url else updated(asset, url=self._locate(asset.url))

        return ImageAssets(**{name: list(map(located, group)) for name, group in assets})

    def _locate(self, place: str | None) -> str | None:
        """Resolve a relative path from the task file's folder, or failing that from the current one."""
        if place is None:
            return None
        candidates = [Path(self.source).expanduser().parent / Path(place).expanduser(), Path(place)]
        return next((str(path.resolve()) for path in candidates if os.path.exists(path)), place)
