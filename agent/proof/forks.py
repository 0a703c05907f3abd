"""Which files go into the forks in which a proof runs."""

import posixpath
import re
from dataclasses import dataclass

from ctxagent.agent.gate.tracker import FileTracker
from ctxagent.common import shell_text
from ctxagent.sandbox.files import FOLDER, File, parents

_TEST = re.compile(
    r"(^|/)(tests|__tests__|__snapshots__|testdata)/|(^|(^|/)src/)(test|testing)/|^spec/.*(?<!\.py)$"
    r"|(^|/)(test_[^/]*|tests?\.[cm]?[jt]s|tests\.py|conftest\.py)$|^test\.\w+$|[._-](test|spec(?!\.py))\.\w+$|Tests?\.\w+$"
)
_BUILD_FOLDER = re.compile(r"(^|/)(build|_build|dist|target|CMakeFiles)(/|$)")
# ELF, archives, Java classes, Mach-O and WebAssembly.
_COMPILED = (b"\x7fELF", b"!<arch>", b"\xca\xfe\xba\xbe", b"\xcf\xfa\xed\xfe", b"\0asm")
_IMPORT = re.compile(r"^\s*(from|import|#\s*include|use|mod|source|require\w*|load)\b|(require|import\w*)\s*\(")
_DATA = (".json", ".jsonl", ".yaml", ".yml", ".txt", ".csv", ".tsv", ".xml", ".html", ".ini", ".toml", ".rst", ".md")


def is_test(path: str) -> bool:
    # A package's own `test` folder, such as django/test, is code under test.
    return _TEST.search(path) is not None or ("/test/" in path and not path.endswith(".py"))


@dataclass(frozen=True)
class Forks:
    shared: dict[str, File | None]
    """Scratch, and the patch's tests."""
    fix: dict[str, File | None]
    scripts: str
    """The command, and the text of the scratch files that it reaches."""
    doubtful: list[str]
    """Scratch that the fix might depend on."""


def plan_forks(tracker: FileTracker, number: int, command: str, typed: set[str]) -> Forks:
    """Choose the files for the proof that was reply `number`. `typed` names files that the model wrote out itself."""
    patch = {change.path: change.after for change in tracker.patch()}
    tests = _tests_among(patch, command, tracker)
    fix = {path: file for path, file in patch.items() if path not in tests}
    scratch = {
        path: version.file
        for path, version in tracker.files(number - 1).items()
        if version.file and path not in patch and path not in tracker.snapshot
        if not version.file.unread and (posixpath.basename(path) in typed or not _is_build_output(path, version.file))
    }
    files = {path: file for path, file in scratch.items() if file != FOLDER}
    reached, scripts = _reach("\n".join([command, *(_text(patch[path]) for path in tests)]), files, tracker)
    written = [path for path, file in fix.items() if file and not file.source]
    added = [line.text for path in written for line in tracker.current(path).lines if line.origin]
    doubtful = [p for p in files if _is_used_by(added, p, tracker) or not (p in reached or p.startswith("/"))]
    return Forks({**scratch, **{path: patch[path] for path in tests}}, fix, scripts, doubtful)


def _tests_among(patch: dict[str, File | None], command: str, tracker: FileTracker) -> set[str]:
    """Without its own script or data a proof would fail for the wrong reason, so those count as tests too."""
    modules = {f"{name.rpartition('.')[2]}.py" for name in re.findall(r"-m\s+(?:unittest\s+)?([\w.]+)", command)}
    named = shell_text.file_names(command) | modules
    new = [path for path in patch if path not in tracker.snapshot]
    tests = {path for path in patch if is_test(path)} | {path for path in new if posixpath.basename(path) in named}
    opened = shell_text.file_names("\n".join(_text(patch[path]) for path in tests))
    return tests | {path for path in new if path.endswith(_DATA) and posixpath.basename(path) in opened}


def _text(file: File | None) -> str:
    return file.data.decode(errors="replace") if file and file.is_text else ""


def _is_build_output(path: str, file: File) -> bool:
    return file.read(0, 8).startswith(_COMPILED) or _BUILD_FOLDER.search(path) is not None


def _reach(text: str, files: dict[str, File], tracker: FileTracker) -> tuple[set[str], str]:
    """Follow names from `text` through the scratch files. Test runners find their files unnamed."""
    reached: set[str] = set()
    while True:
        names = shell_text.file_names(text) | set(re.findall(r"\w+", text))
        found = [p for p in files if p not in reached and (is_test(p) or not names.isdisjoint(_names(p, tracker)))]
        if not found:
            return reached, text
        reached.update(found)
        text = "\n".join([text, *(_text(files[p]) for p in found)])


def _names(path: str, tracker: FileTracker) -> set[str]:
    name = posixpath.basename(path)
    return {name, name.partition(".")[0] or name, *_scratch_folders(path, tracker)}


def _scratch_folders(path: str, tracker: FileTracker) -> list[str]:
    folders = [folder for folder in parents(path) if folder not in tracker.snapshot.folders and folder != "/tmp"]
    return [posixpath.basename(folder) for folder in folders]


def _is_used_by(lines: list[str], path: str, tracker: FileTracker) -> bool:
    """Whether code names the file, or the new folder that it is in, in an import or as a path."""
    name = (_scratch_folders(path, tracker) or [posixpath.basename(path)])[-1]
    imported = re.compile(rf"\b{re.escape(name.partition('.')[0] or name)}\b")
    as_path = re.compile(rf"""['"/]{re.escape(name)}['"/]""")
    return any(as_path.search(line) or (_IMPORT.search(line) and imported.search(line)) for line in lines)
