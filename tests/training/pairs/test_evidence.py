"""Pairs from two bugs in one function, and choosing pairs that no shortcut answers."""

import random

from ctxagent.common.records import updated
from ctxagent.evals.tasks.making.examples import Example
from ctxagent.evals.tasks.making.functions import Module
from ctxagent.evals.tasks.making.issue_text import report_of
from ctxagent.evals.tasks.making.mutations import mutations_of
from ctxagent.sandbox.files import Change, File
from ctxagent.sandbox.patch import make_patch
from ctxagent.store.pair import Provenance
from ctxagent.store.task import Origin, Task
from ctxagent.training.pairs.audit import audit_pairs, without_shortcuts
from ctxagent.training.pairs.evidence import Observation, evidence_pairs
from ctxagent.training.pairs.mirroring import PairSide, mirror
from support.repos import make_repo

CODE = b'''\
def fee(weight, distance):
    """fee(3, 9) is 22."""
    base_charge = weight * 4 + 1
    if distance > 10:
        base_charge += distance // 5
    return base_charge + distance
'''


def tasks_in(repo):
    """Four bugs, on more than one line."""
    (function,), tasks = Module("fee.py", CODE).functions(), []
    for number, mutation in enumerate(mutations_of(function)[::5][:4]):
        patch = make_patch([Change("fee.py", File(mutation.applied_to(CODE)), File(CODE))]).decode()
        origin = Origin(kind="procedural", function=function.address, change=mutation.kind, split="train")
        fields = {"FAIL_TO_PASS": ["t"], "test_cmd": "true", "path": str(repo), "base_commit": "HEAD", "patch": patch}
        tasks.append(Task(instance_id=f"t{number}", problem_statement=f"I get `{number}`.", origin=origin, **fields))
    return tasks


def test_the_sides_differ_in_the_observation_alone_and_no_predictor_tells_them_apart(tmp_path):
    seen = {name: Observation(f"E assert {name[1]} == 22", "run") for name in ("t0", "t1")}
    made = list(evidence_pairs(tasks_in(make_repo(tmp_path, {"fee.py": CODE.decode()})), seen, 500))
    assert len(made) == 6 and "E assert 0" in made[0][0].supporting and "I get `0`" in made[1][0].supporting
    for first, second in made:
        (code, observed), (same_code, other) = (side.split("Observed:") for side in (first.supporting, first.near_miss))
        assert code == same_code and observed != other and "<PATCH_MASKED>" in code and "22" not in code
        assert first.query == second.query and first.answer != second.answer
    assert max(each.accuracy for each in audit_pairs(pair for both in made for pair in both).predictors) <= 0.6


def test_two_bugs_that_give_one_error_on_different_inputs_are_no_pair(tmp_path):
    tasks = tasks_in(make_repo(tmp_path, {"fee.py": CODE.decode()}))
    for number, error in enumerate(["KeyError", "KeyError", "KeyError", "TypeError"]):
        example = Example("t", [], [], "fee", f"{number}, 9", ("returns", str(number)), ("raises", error))
        tasks[number] = updated(tasks[number], problem_statement=report_of([example], str(number), ()))
    made = list(evidence_pairs(tasks, {}, 500))
    assert len(made) == 3 and all("TypeError" in second.supporting for _, second in made)


def test_the_audit_sees_the_shortcuts_of_mined_pairs_and_the_choice_leaves_none():
    def side(name, is_telling):
        answer = f" before_{name} = 1\n-faulty_{name} = 2 + 2\n+faulty_{name} = 2"
        telling = f"before_{name} = 1\n<PATCH_MASKED>\nfaulty_{name} = 2 + 2\nabout{name}"
        return PairSide(f"about{name}", answer, telling if is_telling else f"got {name}{name}", Provenance())

    easy, hard = ([mirror([side(f"a{n}", t), side(f"b{n}", t)], (n, t)) for n in range(40)] for t in (True, False))
    found = {each.name: each.accuracy for each in audit_pairs(pair for both in easy for pair in both).predictors}
    assert [
        found[name] for name in ("the issue alone", "shared identifiers", "faulty lines shown", "the mask's place")
    ] == [1] * 4
    chosen = without_shortcuts(random.Random(0).sample(easy + hard, 80), 60)
    assert len(chosen) == 60 and max(each.accuracy for each in audit_pairs(chosen).predictors) <= 0.55
    assert without_shortcuts(easy, 60) == []
