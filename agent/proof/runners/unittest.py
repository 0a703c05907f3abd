"""unittest, and Django's runner on top of it. `inside/ctxagent_unittest.py` logs their results."""

import re
import shlex
from dataclasses import replace

from ctxagent.agent.proof.runners.runner import Call, Runner, Selection, Tests, in_batches

_DISCOVERED = re.compile(r"(^|/)test[^/]*\.py$")
_DJANGO_VALUES = frozenset(
    {"--settings", "--pythonpath", "--testrunner", "--tag", "--exclude-tag", "--top-level-directory", "--pattern"}
    | {"--verbosity", "--configuration", "-v", "-t", "-p", "-k"}
)


class Unittest(Runner):
    name = "unittest"
    program = re.compile(r"-m\s*unittest(?![^\s;&|)'\"])")

    def command_for(self, call: Call, tests: Tests) -> str:
        roots: dict[str, None] = {}
        for test, result in tests.items():
            root = _import_root(test, result.file or "")
            if root is None:  # A doctest, or a test that `load_tests` makes: unittest cannot find it by its name.
                return call.with_arguments(*call.arguments)
            roots[call.path_to(root)] = None
        command = call.with_arguments(*tests)
        if not self.program.search(call.start):  # A script that calls `unittest.main()`.
            command = replace(call, start=f"{call.start.rpartition(' ')[0]} -m unittest").with_arguments(*tests)
        if not (added := ":".join(root for root in roots if root != ".")):
            return command
        # Discovery puts its start folder on the import path, which naming a test does not.
        setting = f"PYTHONPATH={shlex.quote(added)}:"
        if "PYTHONPATH=" in call.start:
            return command.replace("PYTHONPATH=", setting, 1)
        return f"export {setting}$PYTHONPATH && {command}"


class Django(Runner):
    name = "django"
    program = re.compile(r"(?:(?:manage\.py|django-admin|-m django)\s+test|\bruntests\.py)(?![^\s;&|)'\"])")

    def stages(self, selection: Selection) -> list[Selection]:
        """Run a large suite in growing batches. Django sets up every app first, and then imposes its own order."""
        test_files = [path for path in self.snapshot.paths if _DISCOVERED.search(path)]
        return in_batches(replace(selection, first=list(filter(_DISCOVERED.search, selection.first))), test_files)

    def command_for(self, call: Call, tests: Tests) -> str:
        options = [
            word
            for previous, word in zip(["", *call.arguments], call.arguments, strict=False)
            if word.startswith("-") or previous in _DJANGO_VALUES or word.isdigit() or word == "auto"
        ]
        # Labels go first, because `--parallel` would take one for its value.
        return call.with_arguments(*tests, *options)


def _import_root(test: str, file: str) -> str | None:
    """Find the folder from which `package.module.Class.method` leads to `file`."""
    module = "/".join(test.split(".")[:-2])
    for ending in (f"/{module}.py", f"/{module}/__init__.py"):
        if f"/{file}".endswith(ending):
            return f"/{file}".removesuffix(ending).lstrip("/")
    return None
