"""The parsers of logs and commands, and the ranking of test files. Nothing here starts a sandbox."""

import contextlib
import json
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxagent.agent.proof.runners import CaseResult, Suite, is_test_module, likely_affected
from ctxagent.agent.proof.runners.cargo import Cargo
from ctxagent.agent.proof.runners.ctest import CTest
from ctxagent.agent.proof.runners.go import Go
from ctxagent.agent.proof.runners.pytest import Pytest
from ctxagent.agent.proof.runners.results import MAX_MESSAGE_CHARACTERS, excerpt
from ctxagent.agent.proof.runners.runner import escaped, showing
from ctxagent.sandbox.files import Change, File
from ctxagent.sandbox.snapshot import take_snapshot
from support.repos import make_repo

MONEY = "class Money:\n    def rounded(self):\n        return 1\n\n    def other(self):\n        return 2\n"
FILES = {
    "go.mod": "module m\n",
    "web/package.json": json.dumps({"scripts": {"test": "tsc && pnpm run unit", "unit": "vitest run --coverage src"}}),
    "shop/__init__.py": "",
    "shop/money.py": MONEY,
    "shop/cart.py": "from .money import Money\n",
    "tests/test_changed.py": "",
    "tests/test_money.py": "from shop.money import Money\n",
    "tests/test_prices.py": "from shop import money\nmoney.Money().rounded()\n",
    "tests/test_direct.py": "import shop.money\n",
    "tests/test_checkout.py": "from shop.cart import Cart\n",
    "tests/test_unrelated.py": "import json\n",
    "web/src/sum.ts": "export const sum = 1\n",
    "web/src/index.ts": "export * from './sum.js'\n",
    "web/test/api.test.ts": "import {\n  all\n} from '../src'\n",
}
ENDED = '{"ctxagent": "ended", "code": 1}'


@pytest.fixture(scope="module")
def snapshot(tmp_path_factory):
    with contextlib.closing(take_snapshot(make_repo(tmp_path_factory.mktemp("reading") / "repo", FILES))) as snapshot:
        yield snapshot


def plugin_log(number, name, status, noise):
    result = {"event": "result", "id": name, "status": status, "message": noise}
    return name, [json.dumps({"event": "started", "id": name}), json.dumps(result)]


def go_log(number, name, status, noise):
    events = [{"Action": "run"}, {"Action": "output", "Output": noise}, {"Action": status[:4]}]
    return f"m::{name}", [json.dumps(event | {"Package": "m", "Test": name}) for event in events]


def cargo_log(number, name, status, noise):
    ending = {"passed": "ok", "failed": "failed", "skipped": "ignored"}[status]
    lines = [
        json.dumps({"type": "test", "name": name, "event": state, "stdout": noise}) for state in ("started", ending)
    ]
    return f"::{name}", [f"{{ {lines[0][1:]}", f"test {name} ... ok", f"a child's output{{ {lines[1][1:]}"]


def ctest_log(number, name, status, noise):
    ending = {"passed": "   Passed", "failed": "***Exception: SegFault", "skipped": "***Skipped"}[status]
    lines = [f"    Start {number}: {name}", f"{number}/99 Test  #{number}: {name} ....{ending}  0.01 sec"]
    return name, lines + [f"| {line}" for line in noise.split("\n")]


NAMES = st.text('ab é[]#:.*"\\{', min_size=1, max_size=8)
NOISE = st.text(max_size=20) | st.sampled_from([ENDED, "--- PASS: TestX (0.00s)\n", "    Start 77: x", "FAIL\n"])
CASES = st.dictionaries(NAMES, st.tuples(st.sampled_from(["passed", "failed", "skipped"]), NOISE), max_size=5)


@pytest.mark.parametrize(
    ("kind", "write"), [(Pytest, plugin_log), (Go, go_log), (Cargo, cargo_log), (CTest, ctest_log)]
)
@given(cases=CASES, cut=st.floats(0, 1))
def test_a_log_gives_its_results_and_a_cut_one_invents_none(snapshot, kind, write, cases, cut):
    entries = [write(number, name, *case) for number, (name, case) in enumerate(cases.items(), 1)]
    log = "".join(f"{line}\n" for _, lines in entries for line in lines)
    whole = kind(snapshot).read(log, "")
    expected = {test: status for (test, _), (status, _) in zip(entries, cases.values(), strict=True)}
    assert {test: result.status for test, result in whole.results.items()} == expected
    assert not whole.running
    part = kind(snapshot).read(log[: int(cut * len(log))], "")
    assert all(expected[test] == result.status for test, result in part.results.items())
    assert not part.complete


@given(st.text(), st.integers(0, 3000))
def test_a_message_is_bounded_and_plain(text, repeats):
    message = excerpt(f"FirstError \x1b[31m{text * repeats}\x1b[0m LastError")
    assert len(message) <= MAX_MESSAGE_CHARACTERS
    assert message.startswith("FirstError") and message.endswith("LastError") and "\x1b" not in message


@pytest.mark.parametrize("title", ["a.b", "[1] (x) {2} $^*+?|\\", "it's `id` $(id)", "-v"])
def test_a_title_stays_text_in_a_command(title):
    def passes(printed):
        command = showing('printf "%s\\n" "$0"', [f"^{escaped(title)}$"])
        return subprocess.run(["bash", "-c", command, printed], capture_output=True).returncode == 0

    assert passes(title)
    assert not passes("axb")


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("pytest -x -q tests", "pytest -x -q 'tests/test_money.py::test[a b]'"),
        (
            "X=1 uv run pytest -m 'not slow' tests/ 2>&1 | tail",
            "X=1 uv run pytest -m 'not slow' 'tests/test_money.py::test[a b]'",
        ),
        (
            "cd tests && python -m pytest -c ../x.ini .",
            "cd tests && python -m pytest -c ../x.ini 'test_money.py::test[a b]'",
        ),
        ("make test", "make test"),
    ],
)
def test_a_command_for_one_test(snapshot, command, expected):
    tests = {"tests/test_money.py::test[a b]": CaseResult("passed", "tests/test_money.py")}
    assert Suite(command, snapshot).command_for(tests) == expected


def test_a_command_for_one_test_behind_scripts(snapshot):
    tests = {"web/test/api.test.ts::adds": CaseResult("passed", "web/test/api.test.ts")}
    assert "cd web && tsc && vitest run test/api.test.ts --reporter" in Suite(
        "cd web && yarn test", snapshot
    ).command_for(tests)


def test_test_modules_are_told_from_their_helpers():
    modules = "test_a.py a/b_test.py app/tests.py a.test.ts a.spec.js __tests__/x/a.tsx test/a.js a_test.go tests/a.rs"
    modules += " src/test/FooTest.java test_a.c a_test.sh"
    others = "tests/conftest.py tests/utils.py django/test/testcases.py tests/common/mod.rs tests/test_a.json latest.py"
    others += " test/helpers.js __tests__/fixtures/a.js a/testdata/a_test.go Contest.java a.test.ts.snap"
    others += " app/management/commands/test.py"
    assert [path for path in modules.split() if not is_test_module(path)] == []
    assert [path for path in others.split() if is_test_module(path)] == []


def test_closer_ties_rank_first(snapshot):
    def changed(path, text):
        return Change(path, snapshot.read(path), File(text.encode()))

    changes = [changed("shop/money.py", MONEY.replace("1", "3")), changed("tests/test_changed.py", "#")]
    ranked = [path.removeprefix("tests/test_").removesuffix(".py") for path in likely_affected(snapshot, changes)]
    assert ranked[:5] == ["changed", "money", "prices", "direct", "checkout"]
    assert likely_affected(snapshot, [changed("web/src/sum.ts", "")]) == ["web/test/api.test.ts"]
    assert likely_affected(snapshot, []) == []
