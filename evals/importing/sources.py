"""Runs from files, folders and Hub data sets, one at a time, with the format detected."""

import itertools
import os
import re
from collections.abc import Callable, Container, Iterable, Iterator
from pathlib import Path

from ctxagent.agent.run_folder import PATCH_NAME
from ctxagent.common.errors import InputError
from ctxagent.common.text import one_line, some_of
from ctxagent.evals.batch.folder import MINI_TRAJECTORY_NAME
from ctxagent.evals.importing import atif, claude, codex, gemini, mini, openhands, own, swe_agent
from ctxagent.evals.importing.details import complete
from ctxagent.evals.importing.record import Json, LoggedRun, Skipped
from ctxagent.evals.rows import SourceRow, read_rows
from ctxagent.store.best_of import BEST_OF_NAME
from ctxagent.store.trajectory_file import TRAJECTORY_NAME

SUFFIXES = (".json", ".jsonl", ".traj", ".parquet")

_READERS: tuple[tuple[Callable[[Json], bool], Callable[[Json], LoggedRun]], ...] = (
    (atif.is_atif, atif.read_atif),
    (mini.is_mini, mini.read_mini),
    (swe_agent.is_swe_agent, swe_agent.read_swe_agent),
    (openhands.is_evaluation_row, openhands.read_evaluation_row),
    (swe_agent.is_chat_row, swe_agent.read_chat_row),
)
# A file of these holds one session, with an event in each row.
_SESSION_READERS: tuple[tuple[Callable[[Json], bool], Callable[[Iterable[Json]], LoggedRun]], ...] = (
    (codex.is_codex, codex.read_codex),
    (gemini.is_gemini, gemini.read_gemini),
    (claude.is_claude, claude.read_claude),
)
_UNKNOWN = (
    "it is no trajectory of ctxagent, Codex, Gemini CLI, Claude Code, mini-swe-agent, SWE-agent, SWE-smith, "
    "OpenHands or ATIF"
)


def read_runs(paths: Iterable[str]) -> Iterator[LoggedRun | Skipped]:
    """Yield the runs under `paths`. Only a missing path, or a data set that will not load, raises InputError."""
    return read_sources(find_sources(paths))


def read_sources(sources: Iterable[str | Skipped]) -> Iterator[LoggedRun | Skipped]:
    for source in sources:
        yield from [source] if isinstance(source, Skipped) else (item for _, item in read_source(source))


def find_sources(paths: Iterable[str]) -> list[str | Skipped]:
    """The files under `paths`, and the names of data sets, in a fixed order."""
    found: list[str | Skipped] = []
    for given in paths:
        path = Path(given).expanduser()
        if path.is_dir():
            found += _files_in(path)
        elif path.is_file():
            found.append(str(path))
        elif _is_data_set(given):
            found.append(given)
        else:
            raise InputError(
                f"There is no file or folder {given}. Give trajectories, or OWNER/NAME:SPLIT for a data set on the Hub."
            )
    return list(dict.fromkeys(found))


def read_source(source: str, only: Container[int] | None = None) -> Iterator[tuple[int, LoggedRun | Skipped]]:
    """Each run with its number in the source, by which `only` asks for it again."""
    file = Path(source)
    if not file.exists() and _is_data_set(source):
        yield from _from_rows(read_rows(source), None, only)
        return
    try:
        yield from _from_file(file, only)
    except InputError as error:
        yield -1, Skipped(source, _as_reason(str(error), source))
    except (OSError, RecursionError) as error:
        yield -1, Skipped(source, f"it cannot be read ({getattr(error, 'strerror', 'it is nested too deeply')})")


def _as_reason(message: str, source: str) -> str:
    """Reword an error for a log. A program wrote it, so advice on correcting its JSON would mislead."""
    return (
        re.sub(f"^{re.escape(source)} ", "it ", message)
        .replace(". Correct that line", ", so it may be cut off")
        .rstrip(".")
    )


def _from_file(file: Path, only: Container[int] | None) -> Iterator[tuple[int, LoggedRun | Skipped]]:
    rows = read_rows(str(file))
    head = list(itertools.islice(rows, 2))
    if not head:
        raise InputError("it is empty")
    first, rows = head[0], itertools.chain(head, rows)
    if first.problem and file.suffix != ".jsonl":
        raise InputError(f"it is cut off, or no trajectory: {first.problem}")
    if own.is_own(first.fields):
        yield 0, _imported(lambda: complete(own.read_own(file), {}, file), str(file))
    elif openhands.is_event(first.fields):
        events = [_whole(row) for row in rows]
        yield 0, _imported(lambda: complete(openhands.read_events(events), {}, file), str(file))
    elif read := next((read for matches, read in _SESSION_READERS if any(matches(row.fields) for row in head)), None):
        yield 0, _imported(lambda: complete(_session(read, rows), {}, file), str(file))
    elif not any(row.problem or _reader(row.fields) for row in head):
        raise InputError(_UNKNOWN)
    elif len(head) == 1:
        yield from _from_rows([first._replace(place=str(file))], file, only)
    else:
        yield from _from_rows(rows, None, only)


def _from_rows(
    rows: Iterable[SourceRow], file: Path | None, only: Container[int] | None
) -> Iterator[tuple[int, LoggedRun | Skipped]]:
    for number, row in enumerate(rows):
        if only is None or number in only:
            yield number, _from_row(row, file)


def _from_row(row: SourceRow, file: Path | None) -> LoggedRun | Skipped:
    if row.problem:
        return Skipped(row.place, f"it is cut off, or no trajectory: {row.problem}")
    if not (reader := _reader(row.fields)):
        return Skipped(row.place, _UNKNOWN)
    return _imported(lambda: complete(reader(row.fields), row.fields, file), row.place)


def _reader(fields: Json) -> Callable[[Json], LoggedRun] | None:
    return next((read for matches, read in _READERS if matches(fields)), None)


def _imported(read: Callable[[], LoggedRun], place: str) -> LoggedRun | Skipped:
    try:
        run = read()
    except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
        said = f"it lacks {error}" if isinstance(error, KeyError) else one_line(error, 120)
        return Skipped(place, f"it is not laid out as its format says ({said})")
    run.place = place
    return run if run.steps else Skipped(place, "the model never takes a turn in it")


def _session(read: Callable[[Iterable[Json]], LoggedRun], rows: Iterable[SourceRow]) -> LoggedRun:
    """Read past damaged rows. The agent may still be writing its last, and it goes on after a crash."""
    damaged: list[str] = []

    def events() -> Iterator[Json]:
        for row in rows:
            if row.problem:
                damaged.append(row.place.rpartition(", ")[2])
            else:
                yield row.fields

    run = read(events())
    if damaged:
        run.warning = "; ".join(filter(None, (run.warning, f"it was read without the damaged {some_of(damaged, 3)}")))
    return run


def _whole(row: SourceRow) -> Json:
    if row.problem:
        raise InputError(f"it is cut off at {row.place.rpartition(', ')[2]}")
    return row.fields


def _is_data_set(name: str) -> bool:
    """Whether `name` can be OWNER/NAME on the Hub. `runs/typo` is a mistyped folder if `runs` exists."""
    owner, slash, rest = name.partition("/")
    return (
        bool(owner and slash and rest) and "/" not in rest and not rest.endswith(SUFFIXES) and not Path(owner).exists()
    )


def _files_in(folder: Path) -> Iterator[str | Skipped]:
    """Yield the logs in a folder. In ctxagent's own folders only the trajectories count."""
    problems: list[OSError] = []
    for parent, children, names in os.walk(folder, onerror=problems.append):
        children[:] = sorted(child for child in children if not child.startswith("."))
        # The files at the top of a best-of-N run are copies of its winner's.
        if ("batch.json" in names and "attempts" in children) or BEST_OF_NAME in names:
            continue
        ours = [name for name in (TRAJECTORY_NAME, MINI_TRAJECTORY_NAME) if name in names]
        is_run_folder = ours and PATCH_NAME in names
        reports = {name.removesuffix(".traj") + ".report.json" for name in names if name.endswith(".traj")}
        for name in ours if is_run_folder else sorted(set(names) - reports):
            path = os.path.join(parent, name)
            if not name.endswith(SUFFIXES):
                yield Skipped(path, f"its name ends in none of {', '.join(SUFFIXES)}")
            else:
                yield path if os.path.isfile(path) else Skipped(path, "it is not a regular file")
    yield from (Skipped(str(error.filename), f"it cannot be read ({error.strerror})") for error in problems)
