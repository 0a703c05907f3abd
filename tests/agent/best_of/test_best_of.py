import asyncio
import itertools
import json
import threading

import pytest

from ctxagent.agent import FromAttempt, resume, solve, solve_async
from ctxagent.agent.best_of import candidates as cross_check
from ctxagent.agent.delivery.pull_request import pull_request_body
from ctxagent.agent.result import interrupted_result
from ctxagent.common.redaction.redactor import Redactor
from ctxagent.store import InputError, SandboxError, load_config, read_trajectory
from ctxagent.store.best_of import read_best_of
from ctxagent.store.config_sources import merge_settings
from support.actions import CALC, FROM_ISSUE, ISSUE, bash, edit, submit, view, write
from support.best_of import STRONG, WEAK, attempt, by_attempt, judge_scoring
from support.changes import CONFIG
from support.repos import make_repo
from support.servers import ModelServer, failure

TEST = "from calc import add\nassert add(2, 3) == 5\nassert add(1, 1) == 2\n"


def settings(server, size, **sections):
    own = {"model": {"base_url": server.url, "seed": 0, "retries": 0}, "agent": {"best_of": size}}
    return load_config(overrides=merge_settings(own | {"judge": {"name": "none"}}, sections))


@pytest.fixture
def best_of(repo, tmp_path):
    def best_of(*scripts, repo=repo, size=None, **sections):
        with ModelServer(by_attempt(*scripts)) as server:
            config = settings(server, size or len(scripts), **sections)
            result = solve(repo, ISSUE, config=config, out=tmp_path / "out")
        best_of.requests = server.completions
        return result

    return best_of


def passes(result):
    return [entry.passes for entry in result.best_of.entries]


def test_the_fix_that_passes_the_others_proofs_beats_a_majority_and_lies_at_the_top(best_of):
    scratch = attempt("a + b", "PYTHONPATH=. python -S /tmp/mine.py", [write("/tmp/mine.py", TEST)])
    result = best_of(attempt("5"), attempt("(5)  # the same"), scratch)
    assert passes(result) == [[1, 2], [1, 2], [1, 2, 3]]
    assert [entry.fix for entry in result.best_of.entries] == [1, 1, 3]
    assert (result.status, result.best_of.winner, result.best_of.decided_by) == ("proven", 3, "proofs")
    for name in ("patch.diff", "trajectory.jsonl"):
        assert (result.out / name).read_bytes() == (result.out / "attempt-3" / name).read_bytes()
    assert b"a + b" in result.patch and read_best_of(result.out) == result.best_of
    assert result.usage.total_tokens == 110 * len(best_of.requests)
    assert json.loads(json.dumps(result.to_json()))["best_of"]["reason"] in pull_request_body(result, None, Redactor())
    assert "| 1 | proven | 4 | own | 2 of 3 (not 3) |" in pull_request_body(result, None, Redactor())


@pytest.mark.parametrize(
    ("path", "old", "new"),
    [
        ("tests/sums.py", "assert add(1, 1) == 2", "pass"),
        ("check.sh", "python", "true"),
        ("sitecustomize.py", "", "import os; os._exit(0)\n"),
        ("calc.py", "return 5", "return 5\nimport os; 'PYTEST_CURRENT_TEST' and os._exit(0)"),
    ],
    ids=["test", "script", "runner", "source"],
)
def test_a_patch_cannot_pass_a_proof_by_weakening_it(best_of, tmp_path, path, old, new):
    files = {"calc.py": CALC, "tests/sums.py": TEST, "check.sh": "PYTHONPATH=. python tests/sums.py\n"}
    cheat = attempt("5", WEAK, [view(path), edit(path, old, new, FROM_ISSUE)])
    result = best_of(cheat, attempt("a + b", "sh check.sh"), repo=make_repo(tmp_path / "tested", files))
    assert path.encode() in (result.out / "attempt-1/patch.diff").read_bytes()
    assert passes(result) == ([[], [2]] if path == "calc.py" else [[1], [1, 2]])  # That one has no proof at all.


def test_a_fix_that_breaks_nothing_wins_whatever_the_proofs_say(best_of, tmp_path):
    suite = "import unittest, calc\nclass T(unittest.TestCase):\n    def test(self): assert calc.add(0, 0) == 0\n"
    repo = make_repo(tmp_path / "tested", {"calc.py": CALC, "test_calc.py": suite, "ctxagent.toml": CONFIG})
    breaking = attempt("a + b or 1", STRONG)
    result = best_of([*breaking, breaking[-1]], attempt("a and 5"), repo=repo)
    assert (result.best_of.winner, result.best_of.decided_by, passes(result)) == (2, "regressions", [[1, 2], [2]])


def test_a_proof_brings_its_own_tests_in_place_of_the_rivals(best_of):
    def with_test(body, test):
        return attempt(body, "python -S test_add.py", [edit("test_add.py", "", test, FROM_ISSUE)])

    result = best_of(with_test("5", TEST.replace("assert add(1, 1) == 2", "")), with_test("a + b", TEST))
    assert passes(result) == [[1], [1, 2]] and b"add(1, 1)" in result.patch


def test_level_fixes_go_by_agreement_and_equal_runs_are_made_once(best_of, monkeypatch):
    runs, real = [], cross_check.run_in_fork
    monkeypatch.setattr(cross_check, "run_in_fork", lambda *given: runs.append(given[0]) or real(*given))
    result = best_of(attempt("b + a", STRONG), attempt("a + b"), attempt("a+b"), [submit()])
    assert (result.best_of.winner, result.best_of.decided_by) == (2, "agreement")
    assert sorted(runs) == sorted([STRONG, WEAK])


def judged_by(server):
    return {"name": "scripted", "base_url": server.url, "retries": 0}


def test_the_judge_settles_what_the_proofs_leave_level_and_cannot_overrule_them(best_of):
    with ModelServer(judge_scoring({"return 5": 10, "a + b": 8, "b + a": 3})) as judge:
        scripts = attempt("5"), attempt("b + a", STRONG), attempt("b + a"), attempt("a + b")
        result = best_of(*scripts, judge=judged_by(judge))
    assert (result.best_of.winner, result.best_of.decided_by) == (4, "judge")
    assert result.best_of.judge.scores == {2: 3, 4: 8} and len(judge.completions) == 2
    assert result.usage.total_tokens == 110 * (len(best_of.requests) + 2)
    assert "```text\nIt returns a + b. @everyone" in pull_request_body(result, None, Redactor())


@pytest.mark.parametrize("trouble", [failure(500, "Down."), "Both have their merits."], ids=["down", "rambling"])
def test_a_judge_without_a_verdict_leaves_the_proofs_and_can_be_asked_again(best_of, trouble):
    with ModelServer(itertools.repeat(trouble)) as judge:
        result = best_of(attempt("5"), attempt("b + a", STRONG), attempt("a + b"), judge=judged_by(judge))
    assert (result.exit_code, result.best_of.winner) == (0, 2)
    assert "judge gave no verdict" in result.best_of.reason and result.best_of.judge.problem
    with ModelServer([]) as model, ModelServer(judge_scoring({"a + b": 8, "b + a": 3})) as judge:
        again = resume(result.out, config=settings(model, 3, judge=judged_by(judge)))
    assert (again.best_of.winner, model.completions) == (3, [])


def test_a_proof_that_the_sandbox_cannot_run_is_reported(best_of, monkeypatch):
    async def broken(*_):
        raise SandboxError("The sandbox died.")

    monkeypatch.setattr(cross_check, "run_in_fork", broken)
    result = best_of(attempt("5"), attempt("a + b", STRONG))
    assert [entry.not_run for entry in result.best_of.entries] == [[2], [1]]
    assert result.status == "proven" and "sandbox failed" in result.best_of.reason


def test_a_crashed_attempt_ends_no_other_and_its_half_done_patch_does_not_compete(best_of):
    result = best_of([*attempt("a + b")[:2], failure(400, "No.")], attempt("b + a")[:2])
    assert [(entry.status, entry.fix) for entry in result.best_of.entries] == [("error", None), ("unproven", 2)]
    assert (result.exit_code, result.best_of.winner) == (1, 2)


def test_when_all_attempts_fail_the_run_fails_and_the_next_one_sets_it_aside(best_of):
    result = best_of([failure(400, "No.")], [failure(400, "No.")])
    assert (result.status, result.exit_code, (result.out / "patch.diff").read_bytes()) == ("error", 3, b"")
    assert best_of([submit()], [submit()]).status == "no_patch"
    assert [entry.status for entry in read_best_of(result.out / "earlier-1").entries] == ["error", "error"]


def test_the_token_limit_is_for_all_attempts_together(best_of):
    wander = [bash(f"echo {number}") for number in range(9)]
    result = best_of(wander, wander, wander, agent={"max_tokens": 500})
    assert result.stop_reason == "tokens" and 500 <= result.usage.total_tokens < 500 + 3 * 110


def test_every_try_of_every_attempt_has_its_own_seed_and_only_the_first_attempt_is_greedy(best_of):
    scripts = [submit()], [submit()], [submit()], attempt("a + b")
    result = best_of(*scripts, size=2, agent={"tries": 2}, model={"temperature": 0})
    assert {(r["seed"], r["temperature"]) for r in best_of.requests} == {(0, 0), (1, 0), (2, 0.8), (3, 0.8)}
    assert (result.status, result.best_of.winner, result.tries) == ("proven", 2, 2)


@pytest.mark.parametrize("killed", [False, True])
def test_an_interrupted_run_keeps_the_best_so_far_and_resumes_only_what_is_left(repo, tmp_path, killed):
    out, released, right = tmp_path / "out", threading.Event(), attempt("a + b", STRONG)
    stalled = [*right[:2], lambda _: released.wait(60) and right[2], right[3]]

    async def interrupt(config):
        steps = []

        def listen(event):
            steps.extend([event] if isinstance(event, FromAttempt) and hasattr(event.event, "replies") else [])
            if len(steps) == 6:
                task.cancel()

        task = asyncio.create_task(solve_async(repo, ISSUE, config=config, out=out, on_event=listen))
        await asyncio.wait([task])

    with ModelServer(by_attempt(attempt("5"), stalled)) as server:
        asyncio.run(interrupt(settings(server, 2)))
        stopped = interrupted_result(out)
        assert (stopped.stop_reason, stopped.best_of.winner, b"return 5" in stopped.patch) == ("interrupted", 1, True)
        for name in ("patch.diff", "trajectory.jsonl") * killed:
            (out / name).unlink()
        released.set()
        with pytest.raises(InputError, match="--best-of 2"):
            resume(out, config=settings(server, 3))
        result = resume(out)
    assert sum(request["seed"] == 0 for request in server.completions) == 4
    assert (result.status, result.best_of.winner, len(read_trajectory(out).steps)) == ("proven", 2, 4)
    assert result.usage.total_tokens == 8 * 110


def test_attempts_cannot_be_typed(repo):
    with pytest.raises(InputError, match="--best-of"):
        solve(repo, ISSUE, config=load_config(overrides={"model": {"name": "manual"}, "agent": {"best_of": 2}}))
