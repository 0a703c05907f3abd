"""A session of an interactive agent as a run. Its log names no issue and holds no patch, so both are put together."""

import functools
import posixpath
import re

from ctxagent.common.text import some_of
from ctxagent.evals.importing.chat import joined
from ctxagent.evals.importing.edits import EditedFile, heading_in
from ctxagent.evals.importing.record import Action, Format, LoggedRun, LoggedStep

_LINE_NUMBER = re.compile(r"(?m)^ *\d+[\t→]")


class SessionRun:
    """Collects a session's events in their order. `folder` is where the agent was started."""

    def __init__(self, format: Format, editing_tools: tuple[str, ...]) -> None:
        self.run = LoggedRun(format, [])
        self.folder = ""
        self._editing_tools = editing_tools
        self._calls: dict[str, Action] = {}
        self._requests: list[str] = []
        self._requests_met = 0
        self._files: dict[str, EditedFile] = {}
        self._old_paths: dict[str, str] = {}

    def tell(self, text: str) -> None:
        """Add what the model was told, other than a call's reply."""
        if self.run.steps:
            self.run.steps[-1].note = joined(self.run.steps[-1].note, text)
        else:
            self.run.prompt = joined(self.run.prompt, text)

    def request(self, text: str) -> None:
        """Note words that the user typed. The issue is all of those up to the last edit."""
        self._requests += [text.strip()] if text.strip() else []

    def begin_step(self) -> LoggedStep:
        self.run.steps.append(LoggedStep(""))
        return self.run.steps[-1]

    def call(self, action: Action) -> None:
        self.run.steps[-1].actions.append(action)
        self._calls[action.id] = action

    def reply(self, call_id: str, text: str) -> Action | None:
        if action := self._calls.get(call_id):
            action.output = text
        return action

    def file(self, path: str, moved_to: str | None = None) -> EditedFile:
        """The file that an edit is to. One outside the project, such as a plan, is no part of the patch."""
        if not (name := self._relative(path)):
            return EditedFile()
        self._requests_met = len(self._requests)
        file = self._files.setdefault(name, EditedFile())
        if moved_to and (new_name := self._relative(moved_to)):
            self._files[new_name], self._old_paths[new_name] = self._files.pop(name), self._old_paths.pop(name, name)
        return file

    def finish(self) -> LoggedRun:
        run = self.run
        run.issue = "\n\n".join(self._requests[: self._requests_met or 1])
        run.repo = run.repo or posixpath.basename(_with_slashes(self.folder).rstrip("/"))
        for path, file in sorted(self._files.items()):
            if not file.is_lost:
                run.patch += file.diff(self._old_paths.get(path, path), path, functools.partial(self._heading, path))
        if lost := [path for path, file in self._files.items() if file.is_lost]:
            run.warning = f"its patch lacks {some_of(lost)}, which something else changed between two edits"
        names = {posixpath.basename(path) for path in self._files}
        for action in run.actions:  # Those that failed too, since they show the fix as well.
            action.edits = action.tool in self._editing_tools and any(name in action.typed for name in names)
        return run

    def _relative(self, path: str) -> str | None:
        folder = _with_slashes(self.folder).rstrip("/") + "/"
        whole = posixpath.normpath(posixpath.join(folder, _with_slashes(path)))
        return whole.removeprefix(folder) if whole.startswith(folder) else None

    def _heading(self, path: str, lines: list[str]) -> str:
        """Find the function or class around `lines` in what the model read of the file."""
        wanted = "\n" + "".join(lines).rstrip("\n")
        for action in self.run.actions if wanted.strip() else ():
            if action.output and posixpath.basename(path) in action.typed:
                shown = action.output.partition("\nOutput:")[2] or f"\n{action.output}"
                above, found, _ = _LINE_NUMBER.sub("", shown).partition(wanted)
                if found and (heading := heading_in(above.split("\n"))):
                    return heading
        return ""


def _with_slashes(path: str) -> str:
    """Write a Windows path as any other."""
    return "/" + path.replace("\\", "/") if re.match(r"[A-Za-z]:[\\/]", path) else path
