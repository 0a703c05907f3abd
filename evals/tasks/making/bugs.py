"""The bugs that can be planted in today's code: a small slip, a removed body, a real fix undone, or several at once."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ctxagent.agent.proof.paths import is_test
from ctxagent.common.digests import digest_of_value
from ctxagent.evals.tasks.making.functions import Function, Module, functions_changed, last_line, parse
from ctxagent.evals.tasks.making.history import Commit, changes_of
from ctxagent.evals.tasks.making.mutations import Mutation, mutations_of
from ctxagent.evals.tasks.making.repository import SourceRepo, identifier
from ctxagent.evals.tasks.making.suite import Survey
from ctxagent.evals.tasks.splits import SPLITS, most_held_out, split_of
from ctxagent.sandbox.files import SYMLINK, Change, File
from ctxagent.sandbox.line_diff import merged
from ctxagent.sandbox.snapshot import Snapshot
from ctxagent.store.task import Origin, TaskKind

SHORTEST_REMOVED_BODY, LONGEST_REMOVED_BODY = 3, 60
PARTNERS = 3


@dataclass(frozen=True)
class Bug:
    """`edits` plant the bug, and the tests of `functions` are to catch it."""

    instance_id: str
    origin: Origin
    functions: Sequence[Function]
    edits: Sequence[tuple[Module, Mutation]]

    def files(self) -> dict[str, bytes]:
        files: dict[str, bytes] = {}
        for module, mutation in sorted(self.edits, key=lambda edit: -edit[1].start):
            files[module.path] = mutation.applied_to(files.get(module.path, module.data))
        return files


def covered_functions(snapshot: Snapshot, survey: Survey) -> Iterator[Function]:
    test_files = {test.path for test in survey.tests}
    for path in sorted(survey.lines):
        file = snapshot.read(path)
        if file and file.mode != SYMLINK and path.endswith(".py") and not is_test(path) and path not in test_files:
            functions = Module(path, file.data).functions()
            yield from (function for function in functions if survey.covering(path, function.body_lines))


def in_visiting_order(functions: list[Function], made: Counter[str], seed: int, per_visit: int) -> list[Function]:
    """Put functions with the fewest tasks first, so that a later run covers new ones before old ones."""
    return sorted(functions, key=lambda f: (made[f.address] // per_visit, digest_of_value((seed, f.address))))


def small_bugs(function: Function, survey: Survey, repo: str, seed: object) -> list[Bug]:
    """List a function's small bugs in the order to try them: shuffled, then one of each kind before a second of any."""
    covered = (each for each in mutations_of(function) if survey.covering(function.module.path, each.lines))
    bugs = {bug.instance_id: bug for bug in (_in_function("procedural", function, each, repo) for each in covered)}
    seen: Counter[str] = Counter()
    ranked: list[tuple[int, int, Bug]] = []
    for bug in sorted(bugs.values(), key=lambda bug: digest_of_value((seed, bug.instance_id))):
        seen[bug.origin.change] += 1
        ranked.append((seen[bug.origin.change], len(ranked), bug))
    return [bug for _, _, bug in sorted(ranked)]


def removed_body(function: Function, repo: str) -> list[Bug]:
    """Replace all of a function but its signature and docstring. The list is empty if it is too short or too long."""
    module, body = function.module, function.node.body[1 if function.has_docstring else 0 :]
    lines = range(body[0].lineno, last_line(body[-1]) + 1) if body else range(0)
    if not SHORTEST_REMOVED_BODY <= len(lines) <= LONGEST_REMOVED_BODY or hasattr(body[0], "decorator_list"):
        return []
    stub = Mutation("removed-body", module.start(body[0]), module.end(body[-1]), "raise NotImplementedError", lines)
    return [_in_function("removal", function, stub, repo)]


def _in_function(kind: TaskKind, function: Function, mutation: Mutation, repo: str) -> Bug:
    """The id depends on the function's text alone, so it outlives commits that change other code."""
    module = function.module
    start, end = module.start(function.node), module.end(function.node)
    broken = module.data[start : mutation.start], mutation.replacement.encode(), module.data[mutation.end : end]
    digest = digest_of_value((function.address, module.data[start:end], b"".join(broken)), 10)
    origin = Origin(kind=kind, function=function.address, change=mutation.kind, split=split_of(function.address))
    return Bug(f"{repo}.{identifier(function.name)}.{mutation.kind}-{digest}", origin, [function], [(module, mutation)])


def reverted_fix(source: SourceRepo, commit: Commit, functions: Sequence[Function]) -> Bug | str:
    """Undo a commit's changes to code in today's files, or say why that cannot be done."""
    modules, edits = {function.module.path: function.module for function in functions}, []
    changed: list[str] = []
    for change in (change for change in changes_of(source, commit) if change.path in commit.code):
        if not (change.before and change.after and (module := modules.get(change.path))):
            return "the commit's files are new, gone or not tested"
        data = merged(change.after.data, module.data, change.before.data)
        if data is None or data == module.data or parse(data) is None:
            return "later commits changed the same lines"
        edits.append((module, Mutation("revert", 0, len(module.data), data.decode(), range(len(module.line_starts)))))
        changed += functions_changed(Change(change.path, File(module.data), File(data)))
    if not (tested := [function for function in functions if function.address in changed]):
        return "no test notices"
    function = most_held_out(changed)
    origin = Origin(kind="revert", function=function, change=commit.id, split=split_of(function))
    return Bug(commit.revert_id, origin, tested, edits)


def groups_of(functions: Sequence[Function], repo: str) -> dict[str, list[Function]]:
    """Form groups of two or three functions of one split, by the id of their task. Those across files come first."""
    by_split, groups = defaultdict(list), {}
    for function in sorted(functions, key=lambda function: digest_of_value(function.address)):
        by_split[split_of(function.address)].append(function)
    for gap in range(1, PARTNERS + 1):
        for ring in (by_split[split] for split in SPLITS):
            for first in range(len(ring)):
                places = sorted({(first + gap * step) % len(ring) for step in range(2 + first % 2)})
                group = [ring[place] for place in places]
                if len(group) > 1:
                    groups[f"{repo}.combined-{digest_of_value([(f.address, f.text) for f in group], 10)}"] = group
    return dict(sorted(groups.items(), key=lambda item: (len({f.module.path for f in item[1]}) == 1, item[0])))


def combined(instance_id: str, parts: Sequence[Bug]) -> Bug:
    first, change = parts[0].origin, "+".join(part.origin.change for part in parts)
    origin = Origin(kind="combined", function=first.function, change=change, split=first.split)
    return Bug(instance_id, origin, [f for part in parts for f in part.functions], [e for p in parts for e in p.edits])
