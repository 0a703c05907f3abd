import ast
import asyncio
import re
import shutil
from collections import Counter

import pytest

from ctxagent.common.events import ignore
from ctxagent.evals.grounding.score import fix_of, score_against
from ctxagent.evals.tasks.splits import SPLITS
from ctxagent.store import load_config
from ctxagent.store.records import write_lines
from ctxagent.training.data.sft_examples import worthy_runs
from ctxagent.training.pairs.audit import LIMIT, audit_pairs
from ctxagent.training.practice import build, wordings
from ctxagent.training.practice.corpus import read_modules
from ctxagent.training.practice.demonstrations import demonstrate
from ctxagent.training.practice.pairs import practice_pairs
from ctxagent.training.practice.tasks import changed_line, practice_tasks
from support.command import ctxagent


def shapes(split):
    """Each function's code, without its docstring and its own names."""
    for function in (node for module in read_modules(split) for node in ast.parse(module.source).body):
        names = (node for node in ast.walk(function) if isinstance(node, ast.Name))
        stored = (node.id for node in names if isinstance(node.ctx, ast.Store))
        own = {*(argument.arg for argument in function.args.args), *stored}
        words = re.findall(r"\w+|\S", "\n".join(map(ast.unparse, function.body[1:])))
        yield tuple(words.index(word) if word in own else word for word in words)


def test_no_function_or_wording_is_in_two_splits():
    train, dev, test = (set(shapes(split)) for split in SPLITS)
    assert not (test & train or test & dev or dev & train)
    assert not set(wordings.HELD_OUT) & set(wordings.TRAINING)
    assert max(Counter(module.name for split in SPLITS for module in read_modules(split)).values()) == 1


def test_the_test_split_is_fixed_and_its_issues_seldom_name_the_function(tmp_path):
    tasks = practice_tasks("test", 1000, tmp_path)
    assert len(tasks) == len({task.origin.function for task in tasks}) == 179
    naming = [task for task in tasks if f"{task.origin.function.partition('::')[2]}(" in task.problem_statement]
    assert len(naming) < len(tasks) / 3
    for task in tasks:
        files = {f"{test.partition('::')[0]}.py" for test in task.FAIL_TO_PASS}
        assert files & set(task.hidden_files) and files - set(task.hidden_files)


def test_data_is_made_again_once_its_sources_have_changed(tmp_path, monkeypatch):
    def pairs():
        return asyncio.run(build.Practice(4, load_config(), ignore).pairs("dev"))

    monkeypatch.setattr(build, "_SOURCES", sources := shutil.copytree(build._SOURCES, tmp_path / "sources"))
    pairs().write_text("stale")
    assert pairs().read_text() == "stale"
    for changed in (sources / "demonstrations.py", next(sources.glob("modules/*"))):
        changed.write_text("changed")
        assert pairs().read_text() != "stale"
        pairs().write_text("stale")


@pytest.mark.parametrize("functions", [4, 1000])
def test_no_predictor_solves_the_pairs(functions):
    pairs = practice_pairs("dev", functions)
    assert {pair.kind for pair in pairs} == {"evidence", "cause"}
    assert max(predictor.accuracy for predictor in audit_pairs(pairs).predictors) <= LIMIT


@pytest.mark.full
def test_reference_fixes_resolve_and_demonstrations_are_grounded(tmp_path):
    tasks = practice_tasks("train", 6, tmp_path / "repositories")[:6]
    write_lines(tmp_path / "tasks.jsonl", tasks)
    options = ["--tasks", tmp_path / "tasks.jsonl", "--predictions", "gold", "--out", tmp_path / "gold"]
    assert "100.0%" in ctxagent("eval", "swebench", *options).stdout
    asyncio.run(demonstrate(tasks, tmp_path / "runs", load_config(), ignore))
    runs = {chosen.task: run for chosen, run in worthy_runs(tmp_path / "runs", Counter())}
    assert [score_against(runs[task.instance_id], fix_of(task), task.FAIL_TO_PASS).score for task in tasks] == [1] * 6
    for task in tasks:
        code = runs[task.instance_id].steps[2].turn.text.split("\n")[2:-1]
        assert (
            code[0].startswith(f"def {task.origin.function.partition('::')[2]}(") and code[-1] == changed_line(task)[1]
        )
