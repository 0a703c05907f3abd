"""pytest. `inside/ctxagent_pytest.py` is the plugin that logs its results."""

import re

from ctxagent.agent.proof.runners.runner import Call, Runner, Tests

TAKE_A_VALUE = frozenset(
    {"-c", "-k", "-m", "-p", "-o", "-W", "--ignore", "--ignore-glob", "--deselect", "--confcutdir", "--rootdir"}
    | {"--cov", "--cov-config", "--cov-report", "--import-mode", "--basetemp", "--junitxml", "--junit-xml"}
    | {"--ds", "--doctest-glob", "--config-file", "--override-ini", "--log-file", "--timeout"}
)


class Pytest(Runner):
    name = "pytest"
    program = re.compile(r"(?<![\w.=-])(?<!--with )py\.?test(?![^\s;&|)'\"])")

    def command_for(self, call: Call, tests: Tests) -> str:
        targets = []
        for test in tests:
            file, separator, names = test.partition("::")
            # pytest cannot be asked for parameters that hold an address, and old versions split them at "::".
            function, _, parameters = names.partition("[")
            is_exact = "0x…" not in parameters and "::" not in parameters
            targets.append(call.path_to(file) + separator + (names if is_exact else function))
        options = [word for word in self.options(call, TAKE_A_VALUE) if word != "--pyargs"]
        if any(word.partition("=")[0] == "--cov" for word in options):
            options.append("--no-cov")  # A few tests would miss the project's threshold.
        return call.with_arguments(*options, *dict.fromkeys(targets))
