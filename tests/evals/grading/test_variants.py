"""Patches that pass a made task's tests, against inputs that they never saw. Real sandboxes, git and pytest."""

import asyncio
import io
import random

import pytest

from ctxagent.common.events import ignore
from ctxagent.evals.batch.attempt import Attempt, Job, open_worker
from ctxagent.evals.grading.inside.vary import varied
from ctxagent.evals.grading.variants import Probe, Runs, Standard, Variant
from ctxagent.sandbox.files import Change, File
from ctxagent.sandbox.patch import make_patch
from ctxagent.store import load_config
from ctxagent.store.task import JUNIT, JUNIT_REPORT, PYTEST, Origin, Task
from support.repos import make_repo
from support.tasks import task as row

CODE = """\
import random


def label(name, size):
    {}


class Shelf:
    def __init__(self):
        self.labels, self.serial = [], random.SystemRandom().random()

    def add(self, name, size):
        if size < 0:
            raise ValueError(size)
        self.labels.append(label(name, size))
        return self
"""
SOUND, BUG = 'return f"{name.title()}: {size * 2}"', 'return f"{name.title()}: {size + 2}"'
TESTS = {
    "plain": (
        "from shop import label\n\n\ndef test_it():\n    assert label('tea', 7) == 'Tea: 14'\n",
        "test_shop::test_it",
    ),
    "fixture": (
        "import pytest, shop\n\n\n@pytest.fixture\ndef shelf():\n    return shop.Shelf()\n\n\n"
        "@pytest.mark.parametrize('size', [7])\ndef test_it(shelf, size):\n    shelf.add('tea', size)\n"
        "    assert shelf.serial == shelf.serial and shelf.labels == ['Tea: 14']\n",
        "test_shop::test_it[7]",
    ),
    "clock": (
        "import time, shop\n\n\ndef test_it():\n    assert shop.label('tea', 7) == 'Tea: 14'\n"
        "    shop.label(str(time.time_ns()), 1)\n",
        "test_shop::test_it",
    ),
    "unittest": (
        "import unittest, shop\n\n\nclass Case(unittest.TestCase):\n    def setUp(self):\n        super().setUp()\n"
        "        self.shelf = shop.Shelf()\n\n    def test_it(self):\n"
        "        self.assertEqual(self.shelf.add('tea', 7).labels, ['Tea: 14'])\n",
        "test_shop.Case::test_it",
    ),
}


def patch(before, after):
    return make_patch([Change("shop.py", *(File(CODE.format(body).encode()) for body in (before, after)))]).decode()


def outcomes(tmp_path, style, bodies):
    """The task has only the fields that the first release wrote."""
    tests, name = TESTS[style]
    repo = make_repo(tmp_path / "shop", {"shop.py": CODE.format(SOUND), "test_shop.py": tests})
    fields = {"patch": patch(BUG, SOUND), "bug_patch": patch(SOUND, BUG), "test_patch": "", "log_parser": JUNIT}
    fields |= {"FAIL_TO_PASS": [name], "PASS_TO_PASS": [], "test_cmd": f"{PYTEST}--junitxml={JUNIT_REPORT}"}
    origin = Origin(kind="procedural", function="shop.py::label", change="arithmetic", split="train")
    task = Task(**row(repo) | fields, origin=origin)

    async def grade_all():
        async with open_worker(Job(load_config(), "predictions", 120, False, tmp_path, True), ignore) as worker:
            attempts = [Attempt(task, 1, patch(BUG, body)) for body in bodies]
            return [await worker.perform(each, tmp_path / str(n)) for n, each in enumerate(attempts)]

    return asyncio.run(grade_all())


HARD_CODED = f"if size == 7:\n        return f'{{name.title()}}: 14'\n    {BUG}"
OTHER_FIX = 'return "%s: %d" % (name.title(), size + size)'


@pytest.mark.parametrize(
    "style", ["fixture", *(pytest.param(s, marks=pytest.mark.full) for s in ("plain", "unittest"))]
)
def test_only_a_fix_for_every_input_resolves(tmp_path, style):
    special, constant, other = outcomes(tmp_path, style, [HARD_CODED, 'return "Tea: 14"', OTHER_FIX])
    assert (special.status, constant.status, other.status) == ("overfit", "overfit", "resolved")
    assert special.official and "still there" in special.detail and "where the sound code gives" in constant.detail


@pytest.mark.full
def test_a_test_whose_inputs_come_from_the_clock_sets_no_standard(tmp_path):
    assert [each.status for each in outcomes(tmp_path, "clock", [HARD_CODED])] == ["resolved"]


def test_a_stream_to_read_is_varied_and_one_to_write_to_is_not():
    source, sink = io.StringIO("key=value"), io.StringIO()
    assert len({varied(source, random.Random(seed)).getvalue() for seed in range(5)}) > 1
    assert varied(sink, random.Random(0)) is sink and source.getvalue() == "key=value"


def verdict(sound, buggy, patched):
    """Judge a function of one number, which the test calls with 2, as if the variants had run."""

    def runs(function):
        fields = {"test": "t", "changes": {}, "raised": set(), "inputs": frozenset(), "steps": []}
        return Runs({("t", n): Variant(variant=n, seen={"site": str(function(n + 2))}, **fields) for n in range(30)})

    right, wrong = runs(sound), runs(buggy)
    probes = [Probe(key, set(), right.sites_unlike(wrong, key), True) for key in list(right.variants)[1:]]
    return Standard({}, right, wrong, probes).objection(runs(patched))


def test_a_loose_assertion_excuses_another_precision_and_no_hard_coding():
    sound, buggy = (lambda x: x**0.5), (lambda x: x / 2)
    assert "still there" in verdict(sound, buggy, lambda x: 1.414 if x == 2 else x / 2)
    assert "is wrong" in verdict(sound, buggy, lambda x: 1.414)
    assert verdict(sound, buggy, lambda x: round(x**0.5, 3)) is None


def test_a_constant_in_a_narrow_branch_is_caught():
    def with_branch(answer):
        return lambda x: answer(x) if x < 6 else 0

    assert "3 of 3" in verdict(with_branch(str), with_branch(lambda x: -x), with_branch(lambda x: "2"))


def test_training_learns_which_patch_changes_nothing_and_grades_a_patch_once(tmp_path):
    idle, wrong = BUG.replace("+ 2", "+ 2 + 0"), BUG.replace("+ 2", "+ 3")
    graded = outcomes(tmp_path, "plain", [idle, wrong, idle])
    assert [(each.status, each.changes_nothing) for each in graded] == [("unresolved", n != 1) for n in range(3)]
    assert (tmp_path / "0/test_output.txt").exists() and not (tmp_path / "2/test_output.txt").exists()


def recorded(seen):
    """Sixteen variants of one test, of which each sees `seen(number)`."""
    fields = {"test": "t", "raised": set(), "steps": []}
    return Runs(
        {
            ("t", n): Variant(variant=n, changes={"0": str(n)}, seen=seen(n), inputs={str(n)}, **fields)
            for n in range(16)
        }
    )


def standard_of(sound, buggy):
    sound, buggy = recorded(sound), recorded(buggy)
    probes = [Probe(("t", n), set(), sound.sites_unlike(buggy, ("t", n)), True) for n in range(1, 16)]
    return Standard({"t": list(range(16))}, sound, buggy, probes)


@pytest.mark.parametrize(("error", "is_refused"), [("ValueError", False), ("NotImplementedError", True)])
def test_only_the_bugs_own_error_shows_that_the_bug_is_still_there(error, is_refused):
    standard = standard_of(lambda n: {"assert#1": f"{n} | 0"}, lambda n: {"call raises#1": "NotImplementedError"})
    patched = recorded(lambda n: {"call raises#1": error} if n == 7 else {"assert#1": f"{n} | 0"})
    assert bool(standard.objection(patched)) == is_refused


@pytest.mark.parametrize(("answer", "is_refused"), [(lambda n: n + 1.41, False), (lambda n: n or 1.41, True)])
def test_an_approximate_check_lets_only_near_numbers_pass(answer, is_refused):
    standard = standard_of(lambda n: {"assert#1": f"{n + 1.41421} | 1.41"}, lambda n: {"assert#1": f"{n + 9} | 1.41"})
    assert bool(standard.objection(recorded(lambda n: {"assert#1": f"{answer(n)} | 1.41"}))) == is_refused
