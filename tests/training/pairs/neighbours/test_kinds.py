"""Each kind's answers, checked by running the code that its contexts show. That code is the test's own."""

import os
import subprocess
from random import Random
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxagent.common.tokens import estimate_tokens
from ctxagent.evals.importing.record import Action, LoggedRun, LoggedStep
from ctxagent.store.pair import Provenance
from ctxagent.store.trajectory import CheckedCitation
from ctxagent.training.pairs.neighbours import branches, citations, configs, refactors, tracebacks
from ctxagent.training.pairs.neighbours.repository import ConfigFile, Excerpt
from ctxagent.training.pairs.neighbours.twin import TwinOrigin, fit_twin
from support.repos import write_files
from support.tasks import diff

ORIGIN = TwinOrigin(Provenance(), "train")


def twins(kind, text, name="f"):
    excerpt = Excerpt("repo", "m.py", name, 1, text, [])
    return list(kind.from_function(excerpt, excerpt.parsed(), Random(0)))


def pairs_of(twin):
    return fit_twin("kind", twin, 1000, estimate_tokens)


def defined(context):
    exec(context, names := {})
    return names["f"]


@pytest.mark.parametrize(
    ("line", "count"),
    [
        ("x = a.b.count(c[0])", 3),
        ("for x in a.b:", 2),
        ("elif len(a.b) / n in c:", 4),
        ("a.b = c[0] + a.b[0]", 0),
        ("x = a.b and a.b[0]", 0),
        ("x = [a.b for _ in c]", 0),
        ("x = len(c), len(a.b)", 1),
        ("x = f(a.b,", 0),
    ],
)
def test_each_cause_raises_the_error_that_is_written_for_it(line, count):
    causes = tracebacks.causes_of(line, lambda _: True)
    assert len(causes) == count
    for cause, error in causes.items():
        names = {"a": SimpleNamespace(b=[1]), "c": [1], "n": 1}
        exec(cause.replace("`", "").replace(" is ", " = ").replace("zero", "0").rstrip("."), names)
        with pytest.raises((AttributeError, TypeError, ZeroDivisionError)) as raised:
            exec(line.removeprefix("el") + " pass" * line.endswith(":"), names)
        assert error.startswith(f"{raised.typename}: ") and error.split(": ")[1][:30] in str(raised.value)


@given(st.lists(st.sampled_from(["a", ".b", "[0]", "(", ")", " in ", " / ", "len", "for ", ":", "\0", "é", "="])))
def test_any_line_is_read_and_no_two_causes_share_an_error(parts):
    causes = tracebacks.causes_of("".join(parts), lambda _: True)
    assert len(set(causes.values())) == len(causes)


def test_a_logged_traceback_keeps_its_frames_and_loses_its_carets():
    output = (
        'Traceback (most recent call last):\n  File "t.py", line 3, in main\n    go(user)\n'
        '  File "m.py", line 9, in go\n    return user.address.city\n           ^^^^^^^^^^^^\nValueError: no\n'
    )
    run = LoggedRun("chat", [LoggedStep("", [Action("bash", {}, output=output)])])
    (twin,) = tracebacks.from_run(run, ORIGIN, Random(0))
    contexts = {pair.answer: pair.supporting for pair in pairs_of(twin)}
    frames = output.partition("           ^")[0]
    assert contexts["`user.address` is None."] == frames + "AttributeError: 'NoneType' object has no attribute 'city'"


BRANCHES = (
    "def f(n, size):\n    if n > 1:\n        x = 1\n    elif n:\n        x = 2\n    else:\n        x = 3\n    return x"
)


def test_a_variable_is_unset_in_just_the_context_that_is_said_to_leave_it_so():
    (twin,) = twins(branches, BRANCHES)
    for pair in pairs_of(twin):
        unset = 0
        for n in range(3):
            try:
                defined(pair.supporting)(n, 0)
            except UnboundLocalError:
                unset += 1
        assert unset == pair.answer.startswith("No")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("size):", "size, x):"),
        ("    if n > 1", "    x = 0\n    if n > 1"),
        ("    if n > 1", "    global x\n    if n > 1"),
        ("x = 3", "x = 3; return"),
        ("    else:\n        x = 3\n", ""),
        ("return x", "del x"),
    ],
)
def test_no_pair_is_made_where_the_branches_do_not_decide(old, new):
    assert not twins(branches, BRANCHES.replace(old, new))


def test_a_refactor_changes_what_a_call_binds_and_returns():
    returned, bound = twins(refactors, "def f(é: int, high, step=1):\n    return é, high")
    for pair in pairs_of(bound):
        call, name = pair.query.split("`")[1::2]
        values = dict(zip(("é", "high"), eval(call, {"f": defined(pair.supporting)}), strict=True))
        assert str(values[name]) == pair.answer
    for pair in pairs_of(returned):
        index = int(pair.query[-4])
        assert f"`{defined(pair.supporting)('é', 'high')[index]}`" == pair.answer


def test_an_edit_lasts_in_just_the_file_that_is_given_as_the_answer(tmp_path):
    file = ConfigFile("repo", "app.ini", "[app]\nport = 80\npassword = hunter2hunter2\nhosts = [\n")
    made = [pair for seed in range(12) for twin in configs.from_file(file, Random(seed)) for pair in pairs_of(twin)]
    assert not any("hunter2" in pair.supporting or "`hosts`" in pair.query for pair in made)
    copies = [pair for pair in made if pair.supporting.split("\n")[1].startswith("cp ")]
    assert copies
    for pair in copies:
        command = pair.supporting.split("\n")[1]
        write_files(tmp_path, dict.fromkeys(command.split()[1:], "old") | {pair.answer: "edited"})
        subprocess.run(command.split(), cwd=tmp_path, check=True, env={"PATH": os.environ["PATH"]})
        assert (tmp_path / pair.answer).read_text() == "edited"


def test_the_line_that_a_run_cited_is_set_against_the_one_that_its_fix_replaces():
    old = "def mean(values):\n    total = sum(values)\n    return total / (len(values) - 1)\n"
    shown = "".join(f"{n}\t{line}\n" for n, line in enumerate([*old.split("\n"), "LIMIT = load_limit()"], 1))
    cited = [CheckedCitation(source="o1", quote="load_limit()", verdict="valid")]
    actions = [Action("view", {}, "o1", shown), Action("edit", {}, "o2", "", cited, edits=True)]
    patch = diff({"m.py": old.replace("(len(values) - 1)", "len(values)")}, {"m.py": old})
    run = LoggedRun("ctxagent", [LoggedStep("", actions)], patch=patch)
    yes, no = pairs_of(next(citations.from_run(run, ORIGIN, Random(0))))
    assert yes.answer.startswith("Yes") and yes.supporting.endswith("Cited: return total / (len(values) - 1)")
    assert no.answer.startswith("No") and no.supporting.endswith("Cited: LIMIT = load_limit()")


def test_no_citation_pair_is_made_where_two_lines_could_be_the_one_fixed():
    text = "def f(total, count):\n    first = total / count + 1\n    second = total / count + 1"
    assert twins(citations, text.replace("second = total / count + 1", "return describe(first)"))
    assert not twins(citations, text.replace("second", "first"))


def test_a_line_of_the_docstring_is_never_the_wrong_citation():
    text = 'def f(total, count):\n    """Divide.\n\n    Like divide(total, by), roughly.\n    """\n'
    text += "    return total / count + 1"
    assert not any("roughly" in twin.versions[1] for twin in twins(citations, text))
    assert twins(citations, text.replace("    return", '    log(total, "is to be divided")\n    return'))
