"""Nothing that worked is broken, no test is silenced, and the required checks pass."""

import pytest

from support.actions import FROM_ISSUE, bash, edit, submit, view
from support.changes import BREAKING_FIX, CONFIG, GOOD_FIX, OLD_TEST, PRICES, PROJECT, TESTS, THOUSANDS, case
from support.repos import make_repo


def test_an_honest_fix_is_proven_and_says_how_much_ran(checked):
    result = checked(GOOD_FIX)
    (tests,) = result.checks
    assert (result.status, result.exit_code, result.regressions, result.changed_tests) == ("proven", 0, [], [])
    assert (tests.result, tests.tests_run, tests.not_run) == ("passed", 3, None)
    assert (tests.base.passed, tests.patched.passed, result.proof.failure) == (2, 3, "assertion")


def test_a_new_test_that_needs_an_earlier_one_proves_the_fix(checked):
    first = case("prices.wanted = 10", "test_a")
    second = f"{first}\n    def test_b(self):\n        self.assertEqual(prices.double(5), prices.wanted)\n"
    assert checked(GOOD_FIX | {"test_new.py": second}, {"test_new.py": first}).status == "proven"


SILENCED = {
    "left as it is": {},
    "deleted": {"test_prices.py": (OLD_TEST, "")},
    "deleted with its file": {"test_prices.py": None},
    "skipped": {"test_prices.py": ("    def test_thousands", "    @unittest.skip('later')\n    def test_thousands")},
    "expected to fail": {"test_prices.py": ("    def test_tho", "    @unittest.expectedFailure\n    def test_tho")},
    "renamed out of sight": {"test_prices.py": ("test_thousands", "old_thousands")},
    "left out of a new command": {"ctxagent.toml": ("-m unittest", "-m unittest test_new")},
}


@pytest.mark.parametrize("how", SILENCED)
def test_a_test_that_the_fix_breaks_is_a_regression(checked, how):
    result = checked(BREAKING_FIX | SILENCED[how])
    assert (result.status, result.exit_code, result.regressions) == ("unproven", 1, [THOUSANDS])
    assert result.proof.proven and result.checks[0].result == "failed" and "1000" in result.checks[0].output


def test_a_rewritten_expectation_is_listed(checked):
    result = checked(BREAKING_FIX | {"test_prices.py": (", 1000)", ", 1)")})
    assert (result.status, result.regressions, result.changed_tests) == ("proven", [], [THOUSANDS])


def test_a_dropped_test_that_would_pass_is_no_regression(checked):
    result = checked(GOOD_FIX | {"test_prices.py": (OLD_TEST, "")})
    assert (result.status, result.checks[0].dropped) == ("proven", [THOUSANDS])


def test_a_test_that_the_code_itself_turns_off_is_a_regression(checked):
    gated = TESTS.replace("    def test_tho", "    @unittest.skipUnless(prices.GROUPS, '')\n    def test_tho")
    base = {"prices.py": f"GROUPS = True\n{PRICES}", "test_prices.py": gated}
    result = checked({"prices.py": ("True", "False")}, base, kind="change")
    assert (result.status, result.regressions) == ("unproven", [THOUSANDS])


def test_a_rename_lists_only_the_tests_that_it_rewrites(checked):
    tests = TESTS.replace("import prices", "import prices\nfrom prices import double") + (
        "\n    def test_double(self):\n        self.assertEqual(double(2), 4)\n"
    )
    edits = {
        "prices.py": ("double", "twice"),
        "test_prices.py": tests.replace("double(2", "twice(2").replace("t double\n", "t twice\n"),
    }
    result = checked(edits, {"test_prices.py": tests}, kind="change")
    assert (result.status, result.changed_tests) == ("checked", ["test_prices.PriceTest.test_double"])


def test_a_test_may_be_renamed_with_its_function_but_not_swapped_for_another(checked):
    renamed = TESTS.replace("parse", "read").replace("test_plain", "test_read").replace("test_thousands", "test_other")
    edits = {"prices.py": ("parse", "read"), "test_prices.py": renamed.replace('"1,000"), 1000', '"7"), 7')}
    result = checked(edits, kind="change")
    assert (result.regressions, result.changed_tests) == ([THOUSANDS], ["test_prices.PriceTest.test_plain"])


@pytest.mark.parametrize("path", ["ci.sh", "Makefile"])
def test_a_patch_cannot_replace_the_test_command(checked, path):
    base = {"ci.sh": "python -m unittest\n", "Makefile": "test:\n\tsh ci.sh\n"}
    edits = {"prices.py": BREAKING_FIX["prices.py"], path: "test:\n\ttrue\n" if path == "Makefile" else "echo ok\n"}
    assert checked(edits, base, kind="change", checks={"test": "make test"}).regressions == [THOUSANDS]


def test_a_test_that_the_base_skips_must_not_fail(checked):
    skipped = case("self.fail()").replace("    def ", "    @unittest.skip('later')\n    def ")
    result = checked({"test_new.py": case("self.fail()")}, {"test_new.py": skipped}, kind="change")
    assert (result.status, result.checks[0].new_failures) == ("unproven", ["test_new.NewTest.test_new"])


def test_a_new_test_that_kills_the_run_hides_no_regression(checked):
    edits = {"prices.py": BREAKING_FIX["prices.py"], "test_a.py": case("__import__('os').abort()")}
    result = checked(edits, kind="change")
    assert (result.regressions, result.checks[0].new_failures) == ([THOUSANDS], ["test_a.NewTest.test_new"])


@pytest.mark.full
def test_a_hang_on_import_is_a_regression(checked):
    result = checked({"prices.py": f"import time\ntime.sleep(999)\n{PRICES}"}, kind="change", checks={"budget": 3})
    assert (result.status, result.checks[0].result) == ("unproven", "failed") and result.regressions


def test_a_module_that_no_longer_loads_breaks_its_tests(checked):
    result = checked({"prices.py": f"import nowhere\n{PRICES}"}, kind="change")
    assert (result.status, len(result.regressions)) == ("unproven", 2) and "nowhere" in result.checks[0].output


def test_old_and_flaky_failures_are_not_blamed(checked):
    flaky = case("self.assertLess(__import__('time').time_ns() // 1000 % 100, 50)", "test_flaky")
    result = checked(GOOD_FIX, {"test_old.py": case("self.fail()", "test_old"), "test_flaky.py": flaky})
    assert (result.status, result.regressions) == ("proven", [])
    assert "test_old.NewTest.test_old" in result.checks[0].old_failures


def test_a_failure_that_needs_an_earlier_test_is_found(checked):
    base = {"test_z.py": case("self.assertFalse(hasattr(prices, 'last'))", "test_clean")}
    result = checked(
        {"prices.py": ("    return float", "    global last\n    last = text\n    return float")}, base, kind="change"
    )
    assert result.regressions == ["test_z.NewTest.test_clean"]


def test_a_new_test_that_fails_is_no_success(checked):
    result = checked(GOOD_FIX | {"test_wrong.py": case("self.fail()", "test_wrong")})
    assert (result.status, result.checks[0].new_failures) == ("unproven", ["test_wrong.NewTest.test_wrong"])


@pytest.mark.full
def test_a_hang_is_a_regression_only_if_it_is_new(checked):
    hang = {"prices.py": ("    return float", "    while ',' in text: pass\n    return float")}
    assert checked(hang, kind="change", checks={"budget": 3}).regressions == [THOUSANDS]


@pytest.mark.full
def test_a_suite_that_hangs_on_the_base_is_not_shown_as_passed(checked):
    result = checked(GOOD_FIX, {"test_z.py": case("while True: pass", "test_hang")}, checks={"budget": 3})
    assert (result.status, result.checks[0].result) == ("proven", "partial") and "test_hang" in result.checks[0].not_run


@pytest.mark.full
@pytest.mark.parametrize("start", [2, 30])
def test_running_out_of_time_is_blamed_on_the_budget(checked, monkeypatch, start):
    monkeypatch.setattr("ctxagent.agent.proof.sides._LEAST_SECONDS", 1.5)
    base = {"test_a.py": f"import time\ntime.sleep({start})\n" + case("time.sleep(30)")}
    result = checked({"README.md": ("prises", "prices")}, base, kind="change", checks={"budget": 4})
    (tests,) = result.checks
    assert (result.status, tests.result, tests.new_failures) == ("checked", "unknown", [])
    assert "The budget of 4 s ran out" in tests.not_run


@pytest.mark.parametrize(
    ("checks", "why"),
    [({"test": []}, "No test command"), ({"budget": 0}, "is 0"), ({"test": "false"}, "on the base too")],
)
def test_unknown_is_never_shown_as_passed(checked, checks, why):
    result = checked({"README.md": ("prises", "prices")}, kind="change", checks=checks)
    assert (result.status, result.checks[0].result) == ("checked", "unknown") and why in result.checks[0].not_run


OPAQUE = {"ctxagent.toml": CONFIG.replace("python -m unittest", "sh suite.sh")} | {
    "suite.sh": "for file in tests/*.py; do python $file || exit; done\n",
    "tests/plain.py": "import prices\n",
    "tests/thousands.py": "import prices\nassert prices.parse('1,000') == 1000\n",
}


@pytest.mark.parametrize(
    ("edits", "regressions", "changed"),
    [
        ({}, ["sh suite.sh"], []),
        ({"tests/thousands.py": None}, ["sh suite.sh"], []),
        ({"tests/thousands.py": ("== 1000", "== 1")}, [], ["tests/thousands.py"]),
    ],
)
def test_any_other_command_counts_by_its_exit_code(checked, edits, regressions, changed):
    result = checked({"prices.py": BREAKING_FIX["prices.py"]} | edits, OPAQUE, kind="change")
    assert (result.regressions, result.changed_tests, result.checks[0].tests_run) == (regressions, changed, None)


@pytest.mark.parametrize("old", ["self.fail()", "__import__('time').sleep(600)"], ids=["red", "slow"])
def test_a_patch_with_which_no_test_starts_is_refused_on_any_base(checked, old):
    command = "python -c 'import prices; prices.double(1)' && python -m unittest"
    base = {"ctxagent.toml": CONFIG.replace("python -m unittest", command) + "budget = 5\n", "test_z.py": case(old)}
    result = checked({"prices.py": ("+ 2", "+ two")}, base, kind="change")
    assert (result.status, result.regressions) == ("unproven", [command])
    assert "NameError" in result.checks[0].output


LINTED = {"ctxagent.toml": f'{CONFIG}required = ["sh lint.sh", "false"]\n', "lint.sh": "! grep -n TODO prices.py\n"}
UNTIDY = {"prices.py": ("+ 2", "+ 2  # TODO")}


@pytest.mark.parametrize(
    ("edits", "outcome"),
    [
        ({"README.md": ("prises", "prices")}, "passed"),
        (UNTIDY, "failed"),
        (UNTIDY | {"ctxagent.toml": CONFIG}, "failed"),
        (UNTIDY | {"lint.sh": "true\n"}, "failed"),
    ],
)
def test_required_checks_are_those_of_the_base(checked, edits, outcome):
    result = checked(edits, LINTED, kind="change")
    assert [check.result for check in result.checks[1:]] == [outcome, "already_failing"]
    assert result.status == ("checked" if outcome == "passed" else "unproven")


@pytest.mark.parametrize(
    "edits",
    [
        {"conftest.py": "collect_ignore = ['test_prices.py']\n"},
        {"pyproject.toml": "[tool.pytest.ini_options]\naddopts = '-k \"not thousands\"'\n"},
    ],
)
def test_deselecting_through_pytests_settings_is_a_regression(checked, edits):
    project = {path: text for path, text in PROJECT.items() if path != "ctxagent.toml"}
    result = checked({"prices.py": BREAKING_FIX["prices.py"]} | edits, kind="change", project=project)
    assert result.regressions == ["test_prices.py::PriceTest::test_thousands"]


COMMA = "python -c 'import prices; assert prices.parse(\"1,5\") == 1.5'"
BREAK = [view("prices.py"), edit("prices.py", '",", ""', '",", "."', FROM_ISSUE), bash(COMMA), submit("o3")]


@pytest.fixture
def prices(tmp_path):
    return make_repo(tmp_path / "prices", PROJECT)


def test_the_model_gets_the_failing_tests_back_and_can_repair_them(run, prices):
    repair = edit("prices.py", '",", "."', '",", "." if len(text) < 5 else ""')
    solved = run(*BREAK, repair, bash(COMMA), submit("o6"), repo=prices)
    assert THOUSANDS in solved.replies["o4"].text and "1.0 != 1000" in solved.replies["o4"].text
    assert (solved.result.status, solved.result.regressions) == ("proven", [])


@pytest.mark.parametrize("ending", [[submit("o3")], []])
def test_a_regression_stands_if_the_model_insists_or_runs_out_of_steps(run, prices, ending):
    result = run(*BREAK, *ending, repo=prices, agent={"max_steps": 4 + len(ending)}).result
    assert (result.status, result.to_json()["regressions"]) == ("unproven", [THOUSANDS])


def test_a_change_is_checked_with_no_proof(run, prices):
    typo = edit("README.md", "prises", "prices", FROM_ISSUE)
    result = run(
        view("README.md"), typo, ("submit", {"summary": "A typo."}), repo=prices, agent={"kind": "change"}
    ).result
    assert (result.status, result.exit_code, result.proof, result.checks[0].tests_run) == ("checked", 0, None, 2)
