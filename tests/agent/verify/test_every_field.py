"""Each field of each record is altered in turn. `verify` must notice, or say that it cannot check that field.

A new field fails here until it is checked or listed, and until one of the runs below gives it a value.
"""

import json
import shutil
import typing
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest
from pydantic import BaseModel

from ctxagent.agent import resume, revise, solve
from ctxagent.agent.verify import unchecked
from ctxagent.agent.verify.report import Unchecked
from ctxagent.store import InputError, load_config
from ctxagent.store.best_of import BestOfRecord
from ctxagent.store.images import to_record
from ctxagent.store.trajectory import Line
from support.actions import BUG, CALC, ISSUE, bash, edit, fix, submit, view, write
from support.best_of import STRONG, WEAK, attempt, by_attempt
from support.changes import CONFIG
from support.github import GitHub
from support.pictures import encoded, scene
from support.repos import make_repo
from support.rounds import LAST_REQUEST, REQUEST, SECOND, TEXT_CHECK, THIRD
from support.servers import ModelServer, failure

RECORDS = {model.model_fields["type"].default: model for model in typing.get_args(typing.get_args(Line)[0])}
LISTED = [part for part in vars(unchecked).values() if isinstance(part, Unchecked)]
# With the reviewer's own issue and all the attempts at hand, these are checked.
CHECKED_HERE = (unchecked.ISSUE_IMAGES, unchecked.STOP, unchecked.RIVALS)
NEVER_CHECKED = [name for part in LISTED if part not in CHECKED_HERE for name in part.fields]
OF_ROUNDS = ("start.revision.", "end.interdiff.")
# A crop is kept in its reply alone.
NEVER_STORED = [f"{record}evidence.citations.crop" for record in ("end.", *OF_ROUNDS)]


def fields_of(annotation, path, owner=None):
    """The path of each field that holds no further record, with the model and name that declare it."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield from fields_of(field.annotation, f"{path}.{name}", (annotation, name))
    elif inner := [found for part in typing.get_args(annotation) for found in fields_of(part, path) if found[1]]:
        yield from inner
    else:
        yield path, owner


def cases():
    """A model that occurs in several places is quick in the first, and `full` in the others."""
    seen = set()
    for record, model in (RECORDS | {"best_of": BestOfRecord}).items():
        for path, owner in fields_of(model, record):
            if not any(f"{path}.".startswith(f"{name}.") for name in [*NEVER_CHECKED, *NEVER_STORED]):
                is_quick = owner not in seen and owner[1] != "type" and record != "best_of"
                is_quick = is_quick and ".checks." not in path and not path.startswith(OF_ROUNDS)
                yield pytest.param(path, owner[0].model_fields[owner[1]], id=path, marks=[pytest.mark.full][is_quick:])
                seen.update([] if path.startswith(OF_ROUNDS) else [owner])


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A plain run, one with tests, one with images, a refusal, a fold and a resumption, and a best-of run."""
    folder = tmp_path_factory.mktemp("fields")
    repo = make_repo(folder / "repo", {"calc.py": CALC, "plot.png": encoded(scene("red").resize((2400, 1800)))})
    (picture := folder / "shot.png").write_bytes(encoded(scene("green")))

    def solved(name, script, attach=(), repo=repo, **sections):
        with ModelServer(script) as model:
            settings = {"model": {"base_url": model.url, "seed": 0}, "judge": {"name": "none"}, **sections}
            return solve(repo, ISSUE, attach=attach, config=load_config(overrides=settings), out=folder / name).out

    plain = solved("plain", [view(), fix(), bash(WEAK), submit("o3")])
    region = [{"source": "o5", "region": [50, 80, 100, 120]}]
    script = [bash("seq 900"), failure(400, "This model's maximum context length is 2048 tokens."), "Hm.", fix(BUG)]
    script += [
        bash("cp calc.py copy.py; echo a > a.txt"),
        view(),
        view("plot.png"),
        edit("calc.py", "a - b", "a + b", region),
    ]
    rich = solved("rich", script, [picture], agent={"max_steps": 7})
    with ModelServer([bash(WEAK), submit("o7")]) as model:
        resume(rich, config=load_config(overrides={"model": {"base_url": model.url}}))
    best = solved("best", by_attempt(attempt("2 * b - 1"), attempt("a + b", STRONG)), agent={"best_of": 2})
    suite = {"test_nothing.py": "import unittest\nclass T(unittest.TestCase):\n    def test(self): pass\n"}
    project = make_repo(folder / "project", {"calc.py": CALC, "ctxagent.toml": CONFIG} | suite)
    tested = solved("tested", [view(), fix(), bash(WEAK), submit("o3")], repo=project)
    return {
        plain: {"issue": ISSUE},
        tested: {"issue": ISSUE},
        rich: {"issue": ISSUE, "attach": [picture]},
        best: {"issue": ISSUE},
    }


@pytest.fixture(scope="module")
def rounds(tmp_path_factory):
    """A third round, which began as a pull request."""
    folder = tmp_path_factory.mktemp("rounds")
    repo = make_repo(folder / "repo", {"calc.py": CALC})
    with GitHub(folder / "github", repo) as hub, pytest.MonkeyPatch.context() as patch:
        for name, value in hub.variables.items():
            patch.setenv(name, value)
        hub.open_pull(repo, {"calc.py": CALC.replace("a - b", "a + b")})
        target = hub.url
        with_scratch = [SECOND[0], write("/tmp/check.sh", TEXT_CHECK), bash("sh /tmp/check.sh"), submit("o3")]
        for name, request, script in (("second", REQUEST, with_scratch), ("third", LAST_REQUEST, THIRD)):
            with ModelServer(script) as model:
                config = load_config(overrides={"model": {"base_url": model.url}})
                target = revise(target, request, config=config, out=folder / name).out
    return {target: {"repo": repo}}


def places(value, names, place=()):
    """The keys that lead to each value of a field."""
    if not names:
        yield place
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from places(item, names, (*place, index))
    elif isinstance(value, dict) and names[0] in value:
        yield from places(value[names[0]], names[1:], (*place, names[0]))


def altered(value, annotation):
    """Another value of the same type."""
    kind, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if kind is typing.Literal:
        return next((choice for choice in parts if choice != value), "another")
    if kind is list:
        return value[:-1] if value else [altered(None, parts[0])]
    if kind is tuple:
        return [altered(item, part) for item, part in zip(value or [None] * len(parts), parts, strict=True)]
    if parts:
        return altered(value, parts[0])
    if annotation is bool:
        return not value
    if annotation in (int, float):
        return (value or 0) + 1
    return value[:-1] + ("1" if value.endswith("0") else "0") if value else "Change the minus."


def test_the_runs_are_honest(runs, check):
    for folder, reviewer in runs.items():
        result = check(folder, **reviewer)
        assert (result.status, result.remarks) == ("verified", [])
        listed = {name for part in result.unchecked for name in part.fields}
        assert listed == set(NEVER_CHECKED) - {"start.issue_url", "best_of.judge", *unchecked.REQUESTS.fields}


@pytest.mark.full
def test_the_rounds_are_honest(rounds, check):
    ((folder, reviewer),) = rounds.items()
    result = check(folder, **reviewer)
    assert (result.status, result.remarks) == ("verified", []) and unchecked.REQUESTS in result.unchecked


@pytest.mark.parametrize(("path", "field"), list(cases()))
def test_an_altered_field_is_noticed(request, check, tmp_path, path, field):
    runs = request.getfixturevalue("rounds" if path.startswith(OF_ROUNDS) else "runs")
    record, *names = path.split(".")
    found = []
    for folder in runs:
        file = folder / ("best-of.json" if record == "best_of" else "trajectory.jsonl")
        if file.exists() and (record == "best_of") == (folder.name == "best"):
            text = file.read_text()
            rows = [json.loads(text)] if record == "best_of" else list(map(json.loads, text.splitlines()))
            rows = [row for row in rows if row.get("type") != "end" or row is rows[-1]]  # A resumed run's first end.
            typed = [row if row.get("type", "best_of") == record else None for row in rows]
            found += [(file, rows, place) for place in places(typed, names)]
    assert found, f"None of the runs has a value for {path}."
    file, rows, (*keys, name) = max(found, key=lambda one: bool(reduce(getitem, one[2], one[1])))
    holder = reduce(getitem, keys, rows)
    holder[name] = to_record(scene("blue"), "").base64 if name == "base64" else altered(holder[name], field.annotation)
    copy = shutil.copytree(file.parent, tmp_path / "copy")
    (copy / file.name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    try:
        status = check(copy, **runs[file.parent]).status
    except InputError:
        status = "refused"
    assert status in ("refused", "contradicted", "unconfirmed"), f"Check {path}, or list it in unchecked.py."


def test_each_listed_field_exists_and_each_listed_part_is_documented():
    paths = [
        path for record, model in (RECORDS | {"best_of": BestOfRecord}).items() for path, _ in fields_of(model, record)
    ]
    page = (Path(__file__).parents[3] / "docs/reference/verification.md").read_text()
    for name in (name for part in LISTED for name in part.fields):
        assert any(f"{path}.".startswith(f"{name}.") for path in paths) and f"`{name}`" in page, name
