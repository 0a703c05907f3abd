"""The checks that fail on a pull request's head, each with the part of its log that tells why."""

import re
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import httpx

from ctxagent.agent.issues import github
from ctxagent.agent.issues.pull_requests import Pull
from ctxagent.common.errors import InputError
from ctxagent.common.events import interrupted
from ctxagent.common.terminal import plain_text

MAX_LOGS = 5
EXCERPT_CHARS = 6000

_SECONDS_FOR_A_LOG = 120
_SECONDS_OF_SILENCE = 30
_WINDOW_BYTES = 64 << 10
_FAILED = ("failure", "timed_out")
_ERROR, _STEP = b"##[error]", b"##[group]Run "
_TIMESTAMP = re.compile(r"(?m)^\ufeff?\d{4}-\d\d-\d\dT[\d:.]+Z ?")


class FailedCheck(NamedTuple):
    name: str
    text: str


class LogExcerpt:
    """Takes a job's log in pieces of any size, and keeps what leads up to its last error.

    The end of such a log holds only the clean-up. It is used if there is no error mark, as after a time-out.
    """

    def __init__(self) -> None:
        self._recent = b""
        self._unfinished = b""
        self._step = b""
        self._failure: tuple[bytes, bytes] | None = None

    def add(self, chunk: bytes) -> None:
        lines, newline, rest = (self._unfinished + chunk).rpartition(b"\n")
        lines, self._unfinished = lines + newline, rest[-_WINDOW_BYTES:]
        if (error := lines.rfind(_ERROR)) >= 0:
            end = lines.index(b"\n", error) + 1
            self._take(lines[:end])
            self._failure, lines = (self._step, self._recent), lines[end:]
        self._take(lines)

    def text(self) -> str:
        self.add(b"\n")
        step, data = self._failure or (b"", self._recent)
        text = _TIMESTAMP.sub("", plain_text(data.decode(errors="replace").replace("\r\n", "\n"))).strip()
        heading = plain_text(step.decode(errors="replace")).strip()
        text = text[text.rfind(heading) :] if heading and heading in text else text
        if len(text) > EXCERPT_CHARS:
            tail = text[-EXCERPT_CHARS:]
            text = f"{heading}\n[...]\n{tail.partition(chr(10))[2] or tail}".lstrip()
        return text

    def _take(self, lines: bytes) -> None:
        if (step := lines.rfind(_STEP)) >= 0:
            self._step = lines[step : lines.index(b"\n", step)][:200]
        self._recent = (self._recent + lines[-_WINDOW_BYTES:])[-_WINDOW_BYTES:]


def failed_checks(pull: Pull, warn: Callable[[str], None], progress: Callable[[str], None]) -> Iterator[FailedCheck]:
    """Yield each failed check run and commit status. What cannot be read is warned of, and does not stop the run."""
    logs = 0
    for run in _listed(pull, "check-runs", "check_runs", warn):
        if run["conclusion"] not in _FAILED:
            continue
        output = run["output"]
        text = "\n".join(filter(None, [output["title"], output["summary"], output["text"]]))[:EXCERPT_CHARS]
        # A job of GitHub Actions has the id of its check run. Other services keep their logs to themselves.
        if (run["app"] or {}).get("slug") == "github-actions" and (logs := logs + 1) <= MAX_LOGS:
            progress(f"Reading the log of {run['name']}")
            try:
                text = _read_log(pull.repo.url_of(f"/actions/jobs/{run['id']}/logs"))
            except InputError as error:
                warn(f"the log of the failed check {run['name']} is left out. {error}")
        yield FailedCheck(run["name"], text)
    if logs > MAX_LOGS:
        warn(f"{logs} jobs have failed, and the logs of only the first {MAX_LOGS} are read.")
    for status in _listed(pull, "status", "statuses", warn):
        if status["state"] in ("failure", "error"):
            yield FailedCheck(status["context"], status["description"] or "")


def _listed(pull: Pull, route: str, key: str, warn: Callable[[str], None]) -> list[Any]:
    try:
        return list(pull.repo.pages(f"/commits/{pull.head}/{route}", key))
    except InputError as error:
        warn(f"the pull request's {key.replace('_', ' ')} are left out. {error}")
        return []


def _read_log(url: str) -> str:
    """GitHub redirects to another server, to which httpx does not send the token."""
    excerpt, deadline = LogExcerpt(), time.monotonic() + _SECONDS_FOR_A_LOG
    try:
        with httpx.stream(
            "GET", url, headers=github.headers(), follow_redirects=True, timeout=_SECONDS_OF_SILENCE
        ) as log:
            if not log.is_success:
                raise InputError(f"GitHub answered {log.status_code}. It has expired, or the token may not read it.")
            for chunk in log.iter_bytes():
                excerpt.add(chunk)
                if time.monotonic() > deadline or interrupted.is_set():
                    raise InputError(f"It did not arrive within {_SECONDS_FOR_A_LOG} s.")
    except (httpx.RequestError, httpx.InvalidURL) as error:
        raise InputError(f"It did not arrive ({type(error).__name__}).") from None
    return excerpt.text()
