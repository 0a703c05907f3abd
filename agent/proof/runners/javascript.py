"""vitest, jest and `node --test`. `inside/node_hooks.cjs` gives each a reporter that logs its results.

An id is the test's file, "::", and the titles of its groups and of itself, joined by " > ".
"""

import json
import re
from typing import ClassVar

from ctxagent.agent.proof.runners.ranking import is_test_module
from ctxagent.agent.proof.runners.runner import Call, Runner, Selection, Tests, escaped, in_batches, showing

_CONTROL = re.compile(r"[\x00-\x1f\x7f]")
_END = r"(?![^\s;&|)'\"])"


class _JavaScript(Runner):
    takes_a_value: ClassVar[frozenset[str]]
    replaced: ClassVar[str]
    """Matches the options that a command for single tests sets itself."""

    def kept_options(self, call: Call) -> list[str]:
        words = self.options(call, self.takes_a_value)
        return [
            word
            for previous, word in zip(["", *words], words, strict=False)
            if (word.startswith("-") or previous in self.takes_a_value or re.fullmatch(r"\d+%?|true|false", word))
            and not re.fullmatch(f"({self.replaced})(=.*)?", word)
            and not (previous in self.takes_a_value and re.fullmatch(self.replaced, previous))
        ]


class Vitest(_JavaScript):
    name = "vitest"
    program = re.compile(rf"(?<![\w.=-])vitest(\.mjs)?{_END}")
    takes_a_value = frozenset(
        {"-c", "--config", "-r", "--root", "--dir", "--project", "--workspace", "--environment", "--pool", "--mode"}
        | {"--exclude", "--reporter", "-t", "--testNamePattern", "--outputFile", "--shard"}
    )
    replaced = r"-t|--testNamePattern|--reporter|--coverage\S*|--watch|-w|--run|--shard"

    def command_for(self, call: Call, tests: Tests) -> str:
        own = ["--reporter=verbose", "--no-color", "--coverage.enabled=false", "-t", _whole_titles(tests)]
        command = call.with_arguments("run", *_files(call, tests), *self.kept_options(call), *own)
        return showing(command, [f"✓ .* > {_as_printed(_titles(test), '( [0-9.]+m?s.*)?$')}" for test in tests])


class Jest(_JavaScript):
    name = "jest"
    program = re.compile(rf"(?<![\w.=-])jest(\.js)?{_END}")
    takes_a_value = frozenset(
        {"-c", "--config", "--rootDir", "--roots", "--env", "--testEnvironment", "--projects", "--selectProjects"}
        | {"--testMatch", "--testRegex", "--preset", "--reporters", "-t", "--testNamePattern", "--shard"}
        | {"--testPathIgnorePatterns", "--testPathPattern", "--testPathPatterns", "--setupFilesAfterEnv"}
    )
    replaced = r"-t|--testNamePattern|--testPathPatterns?|--reporters|--coverage|--watch(All)?|--verbose|--shard"

    def command_for(self, call: Call, tests: Tests) -> str:
        own = ["--reporters=default", "--verbose", "--coverage=false", "-t", _whole_titles(tests)]
        command = call.with_arguments(*self.kept_options(call), *own, "--runTestsByPath", *_files(call, tests))
        titles = [_as_printed(_last_title(test), r"( \([0-9.]+ m?s\))?$") for test in tests]
        return showing(command, [f"✓ (.* > )?{title}" for title in titles])


class Node(_JavaScript):
    name = "node"
    program = re.compile(rf"(?<![\w.=-])(node|tsx)(?=(\s+(-[^\s;&|]*|(?<=--import )\S+|(?<=-r )\S+))*\s+--test{_END})")
    has_shim = True
    takes_a_value = frozenset(
        {"--import", "-r", "--require", "--loader", "--experimental-loader", "--env-file", "-C", "--conditions"}
        | {"--test-reporter", "--test-reporter-destination", "--test-name-pattern", "--test-skip-pattern"}
    )
    replaced = r"--test-reporter(-destination)?|--test-name-pattern|--watch|--test-coverage\S*|--test-shard"

    def instructions(self, selection: Selection) -> dict[str, str]:
        files = selection.files if _are_test_modules(selection.tests or {}) else None
        return {"node.json": json.dumps({"files": files, "done": selection.done, "first": []}, default=list)}

    def stages(self, selection: Selection) -> list[Selection]:
        """Run a large suite in batches, since node sorts its files."""
        return in_batches(selection, [p for p in self.snapshot.paths if re.search("[jt]s$", p) and is_test_module(p)])

    def command_for(self, call: Call, tests: Tests) -> str:
        # Before version 22 a pattern sees one title at a time, and skips the subtests of a test that it matches.
        names = [f"--test-name-pattern=^{_as_pattern(_last_title(test))}$" for test in tests]
        is_flat = all(" > " not in _titles(test) and "::" in test for test in tests)
        files = _files(call, tests) if _are_test_modules(tests) else []
        options = self.kept_options(call) if files else [w for w in call.arguments if "--test-reporter" not in w]
        command = call.with_arguments("--test-reporter=tap", *(names if is_flat else []), *options, *files)
        titles = [_last_title(test) for test in tests if "::" in test]
        as_tap = [re.sub(r"[\\#]", r"\\\g<0>", title) for title in titles]
        return showing(command, [f"^ *ok [0-9]+ - (.* > )?{_as_printed(title, '$')}" for title in as_tap])


def _are_test_modules(tests: Tests) -> bool:
    """node names the file that defines a test, which may be a helper of the file to run."""
    return all(result.file and is_test_module(result.file) for result in tests.values())


def _files(call: Call, tests: Tests) -> list[str]:
    return list(dict.fromkeys(call.path_to(result.file) for result in tests.values() if result.file))


def _titles(test: str) -> str:
    return re.sub(r" \(duplicate \d+\)$", "", test.partition("::")[2])


def _last_title(test: str) -> str:
    return _titles(test).split(" > ")[-1]


def _as_pattern(titles: str) -> str:
    """For JavaScript. A title that is made from a test's input can hold a NUL, which no command can."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", escaped(titles))


def _as_printed(titles: str, end: str) -> str:
    """For grep. Each reporter prints a control character in its own way, so the pattern stops at the first."""
    plain, *rest = _CONTROL.split(titles)
    return escaped(plain) + ("" if rest else end)


def _whole_titles(tests: Tests) -> str:
    patterns = dict.fromkeys(_as_pattern(_titles(test)).replace(" > ", "( > | +)") for test in tests)
    return f"^ ?({'|'.join(patterns)})$"
