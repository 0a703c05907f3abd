"""`go test`. `inside/shim_go.sh` logs its JSON events. An id is a package's import path, "::" and the test's name."""

import posixpath
import re
from collections import defaultdict
from functools import cached_property

from ctxagent.agent.proof.runners.results import CaseResult, Report, Status, excerpt
from ctxagent.agent.proof.runners.runner import Call, Runner, Selection, Tests, escaped, json_object, showing
from ctxagent.sandbox.files import ROOT

_STATUSES: dict[str, Status] = {"pass": "passed", "fail": "failed", "skip": "skipped"}
_TAKE_A_VALUE = {"-tags", "-C", "-mod", "-timeout", "-p", "-parallel", "-cpu", "-ldflags", "-gcflags", "-vet", "-skip"}
_DEFINITION = re.compile(rf"{ROOT}/(.*_test\.go):func (\w+)")
_BROKEN_PACKAGE = re.compile(r"FAIL\t(\S+) \[(build|setup) failed\]")
_FRAMING = re.compile(r"\s*(=== [A-Z]+|--- (PASS|FAIL|SKIP):) ")
_ADDRESS = re.compile(r"0xc[0-9a-f]{9}\b|0x[0-9a-f]{11,12}\b")


class Go(Runner):
    name = "go"
    program = re.compile(r"(?<![\w./=-])go test(?![^\s;&|)'\"])")
    has_shim = True

    def instructions(self, selection: Selection) -> dict[str, str]:
        def folders(files: list[str]) -> str:
            return "".join(f"{posixpath.dirname(f'{ROOT}/{file}')}\n" for file in files if file.endswith(".go"))

        texts = {"go.first": folders(list(selection.first))} if selection.first else {}
        if selection.files is not None:
            texts["go.folders"] = folders(list(selection.files))
        if selection.tests is not None:
            texts["go.run"] = _top_level_pattern(selection.tests)
        return texts

    def read(self, log: str, folder: str) -> Report:
        report = Report()
        files: dict[tuple[str, str], str] = {}
        said: dict[str, list[str]] = defaultdict(list)
        printed: list[str] = []
        unfinished: set[str] = set()
        tested: set[str] = set()

        def give_up(package: str, error: list[str]) -> None:
            place = self._folder(package)
            # The root folder's name would stand for everything.
            places = [place] if place else [file for (at, _), file in files.items() if at == place]
            report.unloadable |= dict.fromkeys(places, excerpt("".join(error)))
            unfinished.discard(package)

        for line in log.split("\n"):
            event = json_object(line)
            package, action = str(event.get("Package", "")), event.get("Action")
            test = f"{package}::{_ADDRESS.sub('0x…', str(event['Test']))}" if event.get("Test") else ""
            if found := _DEFINITION.fullmatch(line):
                files[posixpath.dirname(found[1]), found[2]] = found[1]
            elif event.get("ctxagent") == "ended":
                report.exit_code = event["code"]
            elif not event:  # Before Go 1.24, build errors are plain text.
                printed += [f"{line}\n"] if line else []
                if found := _BROKEN_PACKAGE.fullmatch(line):
                    give_up(found[1], printed[-20:])
            elif action in ("output", "build-output"):
                text = str(event.get("Output", ""))
                if not _FRAMING.match(text):
                    said[test or package or str(event.get("ImportPath"))].append(text)
                if not test:
                    printed.append(text)
                    if text in ("PASS\n", "FAIL\n"):  # A test binary that panics or exits does not get to say this.
                        unfinished.discard(package)
            elif test and action == "run":
                report.running[test] = None
                unfinished.add(package)
                tested.add(package)
            elif test and action in _STATUSES:
                file = files.get((self._folder(package) or "", str(event["Test"]).partition("/")[0]))
                message = "".join(said.pop(test, []))
                report.add(test, CaseResult(_STATUSES[action], file, message, event.get("Elapsed", 0)))
                printed += [f"--- FAIL: {event['Test']}\n{message}"] if action == "fail" else []
            elif action == "fail" and package not in tested:
                give_up(package, said.get(event.get("FailedBuild", package)) or printed[-20:])
        got_somewhere = report.exit_code == 0 or bool(report.results or report.unloadable)
        report.complete = report.exit_code is not None and got_somewhere and not unfinished
        report.output = "".join(printed)
        return report

    def command_for(self, call: Call, tests: Tests) -> str:
        options = [
            word
            for previous, word in zip(["", *call.arguments], call.arguments, strict=False)
            if previous in _TAKE_A_VALUE or word.partition("=")[0] in (*_TAKE_A_VALUE, "-race", "-short")
        ]
        packages = dict.fromkeys(test.partition("::")[0] for test in tests)
        names = [test.partition("::")[2] for test in tests]
        pattern = _top_level_pattern(tests)
        if len(names) == 1 and "0x…" not in names[0]:
            pattern = "/".join(f"^{escaped(part)}$" for part in names[0].split("/"))
        command = call.with_arguments(*options, "-count=1", "-v", "-run", pattern, *packages)
        return showing(command, [f"^ *--- PASS: {escaped(name).replace('0x…', '0x[0-9a-f]+')} " for name in names])

    @cached_property
    def _modules(self) -> dict[str, str]:
        manifests = [path for path in self.snapshot.paths if posixpath.basename(path) == "go.mod"]
        named = {
            path: re.search(r'^module\s+"?([^\s"]+)', self.snapshot.text(path), re.MULTILINE) for path in manifests
        }
        return {found[1]: posixpath.dirname(path) for path, found in named.items() if found}

    def _folder(self, package: str) -> str | None:
        module = max((name for name in self._modules if f"{package}/".startswith(f"{name}/")), key=len, default=None)
        return None if module is None else (self._modules[module] + package[len(module) :]).strip("/")


def _top_level_pattern(tests: Tests) -> str:
    names = dict.fromkeys(escaped(test.partition("::")[2].partition("/")[0]) for test in tests)
    return f"^({'|'.join(names)})$"
