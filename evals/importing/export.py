"""Writing runs out, with secrets redacted: as ATIF files, or as chat rows for supervised fine-tuning."""

import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ctxagent.common.errors import InputError
from ctxagent.common.files import make_private_folder, replacing, write_atomically
from ctxagent.common.redaction.redactor import Redactor
from ctxagent.evals.importing.atif import to_atif
from ctxagent.evals.importing.record import Json, LoggedRun, LoggedStep, Skipped
from ctxagent.evals.importing.sources import find_sources, read_sources
from ctxagent.store.redacted_runs import why_withheld
from ctxagent.store.secrets import users_redactor

CHAT_ROW_VERSION = 1


class Export:
    """A run of `ctxagent export`. `counts`, `skipped` and `warnings` fill as it writes."""

    def __init__(
        self, paths: Sequence[str], resolved: bool = False, progress: Callable[[int], None] = lambda _: None
    ) -> None:
        self._sources = find_sources(paths)
        self._resolved = resolved
        self._redactor = users_redactor()
        self._progress = progress
        self.counts = dict.fromkeys(("runs", "duplicates", "not_resolved", "evaluation"), 0)
        self.skipped: list[Skipped] = []
        self.warnings: list[Skipped] = []

    def to_atif(self, folder: Path) -> None:
        """Write a file for each run, named by its task and content, so that exporting again changes nothing."""
        if folder.suffix == ".json" and not folder.is_dir():
            self._to_one_atif_file(folder)
            return
        make_private_folder(folder)
        for run in self._runs():
            name = re.sub(r"[^\w.-]", "_", run.task, flags=re.ASCII).lstrip(".")[:150] or "run"
            write_atomically(folder / f"{name}.{run.digest}.atif.json", self._atif_text(run).encode())

    def to_chat_rows(self, file: Path) -> None:
        """Write a row for each run. If there is none, an earlier file is left as it is."""
        runs = self._runs(file)
        if first := next(runs, None):
            with replacing(file) as rows:
                for run in itertools.chain([first], runs):
                    rows.write(json.dumps(to_chat_row(run, self._redactor)) + "\n")

    def _to_one_atif_file(self, file: Path) -> None:
        runs = list(itertools.islice(self._runs(file), 2))
        if len(runs) > 1:
            raise InputError(f"An ATIF file holds one run, and there are more. Give --out a folder, not {file}.")
        for run in runs:
            with replacing(file) as text:
                text.write(self._atif_text(run))

    def _atif_text(self, run: LoggedRun) -> str:
        return json.dumps(self._redactor.json_for_publishing(to_atif(run)), indent=1) + "\n"

    def _runs(self, out: Path | None = None) -> Iterator[LoggedRun]:
        if out and any(isinstance(s, str) and Path(s).resolve() == out.resolve() for s in self._sources):
            raise InputError(f"--out {out} is among the files to be read. Choose another file, or remove that one.")
        seen = set()
        for run in read_sources(self._sources):
            if isinstance(run, Skipped):
                self.skipped.append(run)
            elif self._resolved and not run.resolved:
                self.counts["not_resolved"] += 1
            elif run.digest in seen:
                self.counts["duplicates"] += 1
            else:
                seen.add(run.digest)
                self.warnings += [Skipped(run.place, run.warning)] if run.warning else []
                if problem := why_withheld(run.patch.encode(errors="replace"), self._redactor):
                    self.warnings.append(Skipped(run.place, problem[0].lower() + problem[1:-1]))
                    run.patch = ""
                self.counts["runs"] += 1
                self.counts["evaluation"] += run.evaluation
                self._progress(self.counts["runs"])
                yield run


def to_chat_row(run: LoggedRun, redactor: Redactor | None = None) -> Json:
    """OpenAI's messages, ending with the model's last turn. Actions that were written as text stay text."""
    redactor = redactor or Redactor()
    messages = [
        {"role": role, "content": text} for role, text in (("system", run.system), ("user", run.prompt)) if text
    ]
    for number, step in enumerate(run.steps, 1):
        messages += _messages(step, number, redactor)
    while messages[-1]["role"] != "assistant":
        messages.pop()
    labels = {"instance_id": run.task, "repo": run.repo, "base_commit": run.commit, "model": run.model}
    outcome = {"patch": run.patch, "resolved": run.resolved, "evaluation": run.evaluation}
    row = {"version": CHAT_ROW_VERSION, "messages": messages, "tools": run.tools, **labels, **outcome}
    return dict(redactor.json_for_publishing(row))


def _messages(step: LoggedStep, number: int, redactor: Redactor) -> Iterator[Json]:
    turn: Json = {"role": "assistant", "content": step.written or step.text}
    turn |= {"reasoning_content": step.reasoning} if step.reasoning else {}
    replies: list[Json] = []
    for index, action in enumerate(step.actions, 1):
        name = action.id or f"call-{number}-{index}"
        if not step.written:
            function = {"name": action.tool, "arguments": json.dumps(redactor.json_for_publishing(action.arguments))}
            turn.setdefault("tool_calls", []).append({"id": name, "type": "function", "function": function})
        if action.output is not None:
            sender = {"role": "user"} if step.written else {"role": "tool", "tool_call_id": name}
            replies.append({**sender, "content": action.output})
    yield from (turn, *replies)
    if step.note:
        yield {"role": "user", "content": step.note}
