"""A proof shows that the code's behaviour changed, and not the check's."""

import shutil

import pytest

from ctxagent.agent.proof.failures import failure_kind
from ctxagent.agent.proof.statements import statements
from ctxagent.store.trajectory import ProofRun
from support.actions import FROM_ISSUE, bash, edit, submit, view, write
from support.changes import GOOD_FIX, PRICES, case
from support.repos import make_repo

QUICK = {"checks": {"budget": 0}}
COMMENT = {"prices.py": ("def double", "# Doubles.\ndef double")}
NO_OP = {"prices.py": ("def double", "UNUSED = 1\n\n\ndef double")}
DOCTEST = '    """\n    >>> double(5)\n    10\n    """\n    return number '
SCRIPT = "import prices\nEXPECTED = 10\nassert prices.double(5) == EXPECTED\n"
BY_ORDER = "import prices\nassert list({'a', 'b'})[0] == 'a'\n"
PRINT = "python -c 'import prices; print(prices.double(5))'"

NO_FIX = {
    "the proof's script": ({"check.py": SCRIPT}, {"check.py": ("= 10", "= 7")}, "python check.py"),
    "a script with a plain name": ({"go.py": SCRIPT}, {"go.py": ("= 10", "= 7")} | NO_OP, "python go.py"),
    "a script behind another": ({"go.py": SCRIPT, "run.sh": "python go.py"}, {"go.py": ("= 10", "= 7")}, "sh run.sh"),
    "a shell script": ({"c.sh": f'[ "$({PRINT})" = 10 ]\n'}, {"c.sh": ("10", "7")}, "sh c.sh"),
    "expected output": ({"out.txt": "10\n"}, {"out.txt": "7\n"}, f"{PRINT} | diff - out.txt"),
    "a doctest's answer": (
        {"prices.py": PRICES.replace("    return number ", DOCTEST)},
        {"prices.py": ("    10", "    7")},
        "python -m doctest prices.py",
    ),
    "a Makefile's test target": (
        {"check.py": SCRIPT, "Makefile": "test:\n\tpython check.py\n"},
        {"Makefile": ("\tpython", "\t-python")},
        "make test",
    ),
    "a comment beside a check by set order": ({"order.py": BY_ORDER}, COMMENT, "python order.py"),
    "dead code beside a check by set order": ({"order.py": BY_ORDER}, NO_OP, "python order.py"),
    "a new script that asserts what was true": ({}, {"repro.py": SCRIPT.replace("10", "7")}, "python repro.py"),
    "a repaired test": ({"test_new.py": case("assert prices.double(5) == 10")}, {"test_new.py": ("10", "7")}, None),
    "an assertion that is disarmed": (
        {"test_new.py": case("self.assertEqual(prices.double(5), 10)")},
        {"prices.py": f"import unittest\nunittest.TestCase.assertEqual = lambda *_: None\n{PRICES}"},
        "python -m unittest test_new",
    ),
}


@pytest.mark.parametrize("what", NO_FIX)
def test_a_change_to_the_check_is_no_fix(checked, what):
    base, edits, proof = NO_FIX[what]
    result = checked(edits, base, proof, **QUICK)
    assert (result.status, result.proof.proven) == ("unproven", False)


SELF_TESTING = "def half(n):\n    return n - 2\n\n\nassert half(10) == 5\n"
FIXES = {
    "with a new doctest": (
        {},
        {"prices.py": ("    return number + 2", f"{DOCTEST}* 2")},
        "python -m doctest prices.py",
        "assertion",
    ),
    "a new function with its doctest": (
        {},
        {"prices.py": f'{PRICES}\n\ndef half(n):\n    """\n    >>> half(4)\n    2.0\n    """\n    return n / 2\n'},
        "python -m doctest prices.py",
        "missing_name",
    ),
    "in a library called testing": (
        {"src/testing/calc.py": "def add(a, b):\n    return a - b\n"},
        {"src/testing/calc.py": ("-", "+")},
        "python -c 'from testing.calc import add; assert add(1, 1) == 2'",
        "assertion",
    ),
    "a new script": ({}, {"greet.py": "print('hi')\n"}, "python greet.py | grep -x hi", "missing_name"),
    "a script that crashed": ({"tool.py": "print(1 / 0)\n"}, {"tool.py": ("0", "2")}, "python tool.py", "error"),
    "a script that tests itself": ({"h.py": SELF_TESTING}, {"h.py": ("- 2", "/ 2")}, "python h.py", "assertion"),
    "in data that the code reads": (
        {"rates/eu.txt": "1", "rate.py": "def of(n):\n    return open(f'rates/{n}.txt').read()\n"},
        {"rates/eu.txt": "2"},
        'python -c \'import rate; assert rate.of("eu") == "2"\' && ls rates/eu.txt',
        "assertion",
    ),
    "of an order that varies": (
        {"s.py": "def first():\n    return list({'a', 'b', 'c', 'd', 'e'})[0]\n"},
        {"s.py": ("list", "sorted")},
        "python -c 'import s; assert s.first() == \"a\"'",
        "assertion",
    ),
}


@pytest.mark.parametrize("what", FIXES)
def test_a_fix_is_proven_and_says_how_it_failed_before(checked, what):
    base, edits, proof, failure = FIXES[what]
    result = checked(edits, base, proof, **QUICK)
    assert (result.status, result.proof.failure) == ("proven", failure), result.proof


def test_a_proof_by_a_missing_name_comes_before_the_good_news(checked):
    result = checked({"prices.py": f"{PRICES}\n\ndef unused():\n    pass\n", "test_new.py": case("prices.unused()")})
    first = statements(result.verdict, result.proof, result.kind)[0]
    assert (result.status, first.tone) == ("proven", "warn") and "missing name" in first.text


def test_each_hunk_says_whether_the_proof_needs_it(checked):
    edits = GOOD_FIX | {
        "prices.py": PRICES.replace("+ 2", "* 2").replace("float(", "float(0) + float("),
        "other.py": "A = 1\n",
    }
    result = checked(edits, **QUICK)
    assert [(hunk.path, hunk.line, hunk.support) for hunk in result.hunks] == [
        ("other.py", 0, "not_exercised"),
        ("prices.py", 2, "not_exercised"),
        ("prices.py", 6, "needed"),
        ("test_new.py", 0, "test"),
    ]


GREET = "def greet(language):\n    return open(f'{FOLDER}{language}.json').read()[:5] if language == 'en' else ''\n"


@pytest.mark.parametrize("folder", ["locales/", ""])
def test_a_fix_cannot_lean_on_scratch_that_it_finds_by_a_computed_name(run, tmp_path, folder):
    repo = make_repo(tmp_path / "greeter", {"greet.py": f"FOLDER = {folder!r}\n{GREET}", f"{folder}en.json": "hello"})
    solved = run(
        view("greet.py"),
        edit("greet.py", " if language == 'en' else ''", "", FROM_ISSUE),
        write(f"{folder}de.json", "hallo"),
        bash("python -c \"from greet import greet; assert greet('de') == 'hallo'\""),
        *[submit("o4")] * 2,
        repo=repo,
    )
    assert solved.result.status == "unproven" and f"not in the patch: {folder}de.json" in solved.result.proof.reason


CRATE = {
    "Cargo.toml": '[package]\nname = "calc"\nversion = "0.1.0"\nedition = "2021"\n',
    ".gitignore": "target\nCargo.lock\n",
    "src/lib.rs": "pub fn add(a: i32, b: i32) -> i32 {\n    a - b\n}\n\n"
    "#[cfg(test)]\nmod tests {\n    use super::*;\n\n"
    "    #[test]\n    fn zero() {\n        assert_eq!(add(3, 0), 3);\n    }\n}\n",
}
SUM = "\n    #[test]\n    fn sum() {\n        assert_eq!(add(2, 1), 3);\n    }\n}\n"
WITH_SUM = CRATE["src/lib.rs"].removesuffix("}\n") + SUM


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("cargo"), reason="needs cargo")
@pytest.mark.parametrize(
    ("before", "after", "status", "regressions"),
    [
        (CRATE["src/lib.rs"], WITH_SUM.replace("a - b", "a + b"), "proven", 0),
        (WITH_SUM, WITH_SUM.replace("1), 3", "1), 1"), "unproven", 0),
        (
            CRATE["src/lib.rs"],
            WITH_SUM.replace("a - b", "a + 1").replace("#[test]\n    fn zero", "fn zero"),
            "unproven",
            1,
        ),
    ],
)
def test_rusts_inline_tests_are_told_from_its_code(checked, before, after, status, regressions):
    result = checked({"src/lib.rs": after}, project=CRATE | {"src/lib.rs": before})
    assert (result.status, len(result.regressions)) == (status, regressions), result


@pytest.mark.parametrize(
    ("output", "kind"),
    [
        ("    assert add(2, 3) == 5\nE   assert -1 == 5\nFAILED t.py::t - assert -1 == 5", "assertion"),
        ("    assert parse(None)\nE   AttributeError: 'NoneType' object has no attribute 'x'", "error"),
        ("E   ImportError: cannot import name 'x'\nERROR t.py\nInterrupted: 1 error during collection", "missing_name"),
        (
            "    assert m.new()\nE   AttributeError: module 'm' has no attribute 'new'\nt - AttributeError: m...",
            "missing_name",
        ),
        ("error[E0425]: cannot find function `f` in this scope\nerror: could not compile `c`", "missing_name"),
        ("thread 'main' panicked at src/lib.rs:9:9:\nassertion `left == right` failed", "assertion"),
        ("thread 'main' panicked at src/lib.rs:9:9:\nindex out of bounds", "error"),
        ("TypeError: calc.half is not a function", "missing_name"),
        ("./calc_test.go:6:5: undefined: Half\nFAIL\tcalc [build failed]", "missing_name"),
        ("", "assertion"),
    ],
)
def test_how_a_runner_failed(output, kind):
    assert failure_kind(ProofRun(exit_code=1, output=output)) == kind
