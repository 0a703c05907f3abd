"""Which files hold tests, and which of them a change is likely to affect. No code is run."""

import math
import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from ctxagent.sandbox.files import Change, File
from ctxagent.sandbox.git import private_git
from ctxagent.sandbox.snapshot import Snapshot

MAX_NAMES = 40
IMPORT_DEPTH = 4

_JS = r"[cm]?[jt]sx?"
_TEST_MODULE = re.compile(
    rf"""(^|/)(
        (test_[^/]*|[^/]*_tests?|tests?|unittest_[^/]*)\.py
        | tests?/([^/]+/)*test[^/]*\.py(?<!utils\.py)(?<!cases\.py)(?<!testing\.py)
        | ([^/]*[._-](test|spec)|test|test-[^/]*)\.{_JS} | (__tests__/([^/]+/)*|tests?/)[^/]+\.{_JS}
        | [^/]*_test\.go | tests/([^/]+|[^/]+/main)\.rs | ([^/]*_)?tests?\.rs
        | (Test[A-Z][^/]*|[^/]*[a-z0-9](Tests?|IT|Spec))\.(java|kt|scala|groovy|cs|php|swift)
        | (test[_-][^/]*|[^/]*[_-](unit)?tests?)\.(c|cc|cpp|cxx|sh|bash|rb|lua|exs|dart|R) | [^/]*_spec\.(rb|lua)
        | [^/]+\.bats | t/[^/]+\.t
    )$""",
    re.VERBOSE,
)
_NOT_TESTS = re.compile(
    r"(^|/)(node_modules|testdata|__fixtures__|__mocks__|__snapshots__|management/commands)/|\.d\.[cm]?ts$"
    rf"|(^|/)(__tests__|tests?)/(([^/]+/)*(fixtures|helpers|support|utils)/[^.]*|(_[^/.]*|setup[^/.]*|helpers?|utils?|common))\.({_JS}|rs)$"
)
_SOURCES = ("py", "js", "jsx", "mjs", "cjs", "ts", "tsx", "mts", "cts", "vue", "go", "rs", "c", "cc", "cpp", "h", "hpp")
_IMPORT_LINE = r"^\s*(from|import|use|pub use|#\s*include)\b|\bfrom ['\"]|(require|import)\(|^\s+(\w+ )?\"[^\" ]+\"$"
_PYTHON_IMPORT = re.compile(r"\s*(?:from\s+(\.*)([\w.]*)\s+)?import\s+(.*)")
_DEFINITION = re.compile(
    r"(\s*)(?:(?:export|default|pub(?:\(\w+\))?|async|static|public|private|const(?= fn)|unsafe)\s+)*"
    r"(?:(?:def|class|function\*?|fn|struct|enum|trait|interface|type|func(?:\s*\([^)]*\))?)\s+(\w+)"
    r"|(?<![ \t])(?:(?:const|let|var) )?(\w+)\s*(?::[^=]+)?=[^=]|(?<=export )const (\w+)"
    r"|(?!(?:if|for|while|switch|catch|return|else)\b)(?:[\w*]+ +\**)*(\w+)\([^;]*\)[^;()]*\{\s*$)"
)
_PLAIN_NAMES = {"test", "tests", "spec", "src", "lib", "init", "index", "mod", "main", "base", "py"}


def is_test_module(path: str) -> bool:
    """Tell whether a file's name and place mark it as holding tests, as opposed to their helpers or data."""
    return _TEST_MODULE.search(path) is not None and _NOT_TESTS.search(path) is None


def likely_affected(snapshot: Snapshot, changes: Sequence[Change]) -> list[str]:
    """List the test files that have some tie to the changes, the closest first."""
    removed = {change.path for change in changes if change.after is None}
    changed = [change.path for change in changes]
    tests = {path for path in (*snapshot.paths, *changed) if is_test_module(path)} - removed
    scores: dict[str, float] = defaultdict(float)
    for evidence in (
        ((path, 1000.0) for path in changed),
        _by_name(tests, changed),
        _by_imports(snapshot, tests, changed),
        _by_mentions(snapshot, tests, changes),
    ):
        for path, score in evidence:
            scores[path] += score
    return sorted(tests.intersection(scores), key=lambda path: (-scores[path], path))


def _rarity(matches: int, total: int) -> float:
    """From 1 for a clue that points to one test file, down to nearly 0 for one that points to all."""
    return math.log((total + 1) / max(matches, 1)) / math.log(total + 1) if total else 0


def _words(path: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", posixpath.splitext(path)[0]).lower()
    return [word.removesuffix("s") for word in re.findall(r"[a-z0-9]+", spaced) if word not in _PLAIN_NAMES]


def _by_name(tests: set[str], changed: list[str]) -> Iterator[tuple[str, float]]:
    """Score tests that are named like a changed file or its folders, or that lie beside it."""
    holders: dict[str, list[str]] = defaultdict(list)
    namesakes: dict[tuple[str, ...], list[str]] = defaultdict(list)
    folders: dict[str, list[str]] = defaultdict(list)
    for test in tests:
        namesakes[tuple(_words(posixpath.basename(test)))].append(test)
        folders[posixpath.dirname(test)].append(test)
        for word in set(_words(test)):
            holders[word].append(test)
    weights: dict[str, float] = {}
    for path in changed:
        own = _words(posixpath.basename(path))
        inner = path.partition("/")[2] if path.count("/") > 1 else path  # The top folder names the whole project.
        weights |= dict.fromkeys(set(_words(inner)) - weights.keys(), 3) | dict.fromkeys(own, 5)
        for group in (namesakes[tuple(own)] if own else [], folders[posixpath.dirname(path)]):
            yield from ((test, 6 * _rarity(len(group), len(tests))) for test in group)
    for word, weight in weights.items():
        yield from ((test, weight * _rarity(len(holders[word]), len(tests))) for test in holders[word])


def _by_imports(snapshot: Snapshot, tests: set[str], changed: list[str]) -> Iterator[tuple[str, float]]:
    """Score tests that import a changed file, and less for each module in between."""
    importers = _importers(snapshot)
    seen, layer = set(changed), set(changed)
    for depth in range(IMPORT_DEPTH):
        layer = {importer for path in layer for importer in importers.get(path, ())} - seen
        seen |= layer
        reached = layer & tests
        yield from ((test, (1 + 7 * _rarity(len(reached), len(tests))) / 3**depth) for test in reached)


def _importers(snapshot: Snapshot) -> dict[str, set[str]]:
    """Map each source file to those that import it. A module is known by any ending of its path."""
    modules: dict[str, list[str]] = defaultdict(list)
    for path in snapshot.paths:
        stem, _, extension = path.rpartition(".")
        if extension in _SOURCES:
            name = posixpath.dirname(path) if extension == "go" else re.sub(r"/(__init__|index|mod)$", "", stem)
            parts = f"/{name}".split("/")
            for start in range(len(parts)):
                modules["/".join(parts[start:])].append(path)
    importers: dict[str, set[str]] = defaultdict(set)
    for path, line in _grep(snapshot, "-E", "-e", _IMPORT_LINE, "--", *(f"*.{ending}" for ending in _SOURCES)):
        for candidates in _imported(path, line):
            found = next((modules[name] for name in candidates if name in modules), [])
            for module in found if len(found) <= 3 or path.endswith(".go") else ():
                importers[module].add(path)
    return importers


def _imported(path: str, line: str) -> Iterator[list[str]]:
    """Yield the possible names of each module that a line imports, the best first. "/" starts a whole path."""
    folder = posixpath.dirname(f"/{path}")
    if path.endswith(".py"):
        if found := _PYTHON_IMPORT.match(line):
            dots, package = found[1] or "", (found[2] or "").replace(".", "/")
            if dots:
                package = posixpath.normpath(posixpath.join(folder, "../" * (len(dots) - 1), package))
            for name in re.findall(r"(?:^|,)[\s(]*([\w.]+)", found[3]) or [""]:
                whole = posixpath.join(package, name.replace(".", "/"))
                yield [f"/{whole}", whole, f"/{package}", package]
    elif path.endswith(".rs"):
        parts = re.findall(r"\w+", line.partition("use ")[2].partition("{")[0])[1:]
        yield [*("/".join(["src", *parts[:end]]) for end in range(len(parts), 0, -1)), "src/lib"]
    elif quoted := re.search(r"""['"<]([^'"<>]+)['">]""", line):
        name = re.sub(rf"\.({_JS}|h|hpp|vue)$|/index(\.\w+)?$", "", quoted[1])
        parts = name.split("/")
        yield [posixpath.normpath(posixpath.join(folder, name)), *("/".join(parts[i:]) for i in range(len(parts)))]


def _by_mentions(snapshot: Snapshot, tests: set[str], changes: Sequence[Change]) -> Iterator[tuple[str, float]]:
    """Score tests that name a changed function, class or data file."""
    names = list(dict.fromkeys(name for change in changes for name in _changed_names(change)))[:MAX_NAMES]
    if not names:
        return
    endings = {f"*{posixpath.splitext(test)[1]}" for test in tests}
    found = _grep(snapshot, "-owF", *(f"-e{name}" for name in names), "--", *endings)
    mentions = Counter((path, name) for path, name in found if path in tests)
    spread = Counter(name for _, name in mentions)
    for (path, name), count in mentions.items():
        yield path, 8 * _rarity(spread[name], len(tests)) ** 2 * (1 + math.log10(count))


def _changed_names(change: Change) -> Iterator[str]:
    """Yield the names of the definitions that hold a changed line."""
    if change.path.rpartition(".")[2] not in (*_SOURCES, "java", "kt", "rb"):
        yield from re.findall(r"^[\w.-]+$", posixpath.basename(change.path))
        return
    before, after = _lines(change.before), _lines(change.after)
    for lines, others in ((before, after), (after, before)):
        # With its predecessor, a line that is common in the file still counts as changed.
        unchanged = set(zip(["", *others], others, strict=False))
        enclosing: list[tuple[int, str]] = []
        for previous, line in zip(["", *lines], lines, strict=False):
            indent = len(line) - len(line.lstrip())
            if not line.lstrip().startswith((")", "{")):
                enclosing = [(depth, name) for depth, name in enclosing if depth < indent]
            if len(line) < 300 and (found := _DEFINITION.match(line)):
                enclosing.append((indent, next(filter(None, found.groups()[1:]))))
            if (previous, line) not in unchanged:
                yield from (name for _, name in enclosing if len(name) > 2 and not name.startswith("__"))


def _lines(file: File | None) -> list[str]:
    text = file.data.decode(errors="replace") if file and file.is_text else ""
    return [line for line in text.splitlines() if line.strip()]


def _grep(snapshot: Snapshot, *arguments: str) -> Iterable[tuple[str, str]]:
    search = (f"--git-dir={os.devnull}", "grep", "--no-index", "-Iz", *arguments)
    listing = os.fsdecode(private_git(snapshot.root, *search, success=(0, 1)))
    return re.findall(r"([^\0]*)\0(.*)\n", listing)
