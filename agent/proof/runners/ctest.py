"""CTest. Its reports come only at the end, so `inside/shim_ctest.sh` logs its progress, without the tests' output."""

import re

from ctxagent.agent.proof.runners.results import CaseResult, Report, Status
from ctxagent.agent.proof.runners.runner import Call, Runner, Selection, Tests, escaped, json_object, numbered, showing

_STARTED = re.compile(r" +Start +(\d+): (.*?)(?: \(run \d+/\d+\))?")
_FINISHED = re.compile(r" *(?:\d+/(\d+))? +Test +#(\d+): .*\.(?:   |\*\*\*)(.*?) *(\d+\.\d+) sec")
_DETAILS = re.compile(r"^\d+/\d+ Test: ([^\n]*)\n.*?^Output:\n-+\n(.*?)<end of output>", re.MULTILINE | re.DOTALL)
_QUIET = {"-Q", "--quiet", "--progress", "-V", "-VV", "--verbose", "--extra-verbose", "--output-on-failure"}


class CTest(Runner):
    name = "ctest"
    program = re.compile(r"(?<![\w./=-])ctest(?![^\s;&|)'\"])")
    has_shim = True

    def instructions(self, selection: Selection) -> dict[str, str]:
        # CMake's regular expressions have a small limit on their size.
        pattern = _pattern(selection.tests or {})
        return {"ctest.names": pattern} if selection.tests and len(pattern) < 10_000 else {}

    def read(self, log: str, folder: str) -> Report:
        report = Report()
        names: dict[int, str] = {}
        endings: dict[int, tuple[str, float]] = {}
        printed, details = [], []
        for line in log.split("\n"):
            if line.startswith("| "):
                details.append(line[2:])
            elif (event := json_object(line)).get("ctxagent") == "ended":
                report.exit_code = event["code"]
            else:
                printed.append(line)
                if found := _STARTED.fullmatch(line):
                    names.setdefault(int(found[1]), found[2])
                elif (found := _FINISHED.fullmatch(line)) and int(found[2]) in names:
                    endings[int(found[2])] = found[3], float(found[4])
                    report.collected = int(found[1]) if found[1] else report.collected
        outputs = dict(_DETAILS.findall("\n".join(details)))
        numbers = sorted(names)
        for number, test in zip(numbers, numbered([names[number] for number in numbers]), strict=True):
            if number not in endings:
                report.running[test] = None
                continue
            ending, seconds = endings[number]
            is_skipped = ending.startswith(("Skipped", "Not Run (Disabled)"))
            status: Status = "passed" if ending == "Passed" else "skipped" if is_skipped else "failed"
            message = "\n".join([*outputs.get(names[number], "").splitlines()[-20:], ending])
            report.add(test, CaseResult(status, None, message, seconds))
            printed += [f"{test}:\n{message}"] if status == "failed" else []
        got_somewhere = report.exit_code == 0 or bool(endings)
        report.complete = report.exit_code is not None and got_somewhere and len(endings) >= (report.collected or 0)
        report.output = "\n".join(printed)
        return report

    def command_for(self, call: Call, tests: Tests) -> str:
        options = [word for word in call.arguments if word not in _QUIET]
        command = call.with_arguments(*options, "--output-on-failure", "-R", _pattern(tests))
        return showing(command, [f"Test +#[0-9]+: {escaped(_name(test))} \\.+ +Passed" for test in tests])


def _name(test: str) -> str:
    return re.sub(r" \(duplicate \d+\)$", "", test)


def _pattern(tests: Tests) -> str:
    return f"^({'|'.join(escaped(_name(test)) for test in tests)})$"
