"""`cargo test`. `inside/shim_cargo.sh` logs the JSON events of cargo, of each test binary and of rustdoc.

An id is the root file of the test's target, "::" and the test's name. A doctest's is rustdoc's, without the line.
"""

import posixpath
import re
from collections import defaultdict
from typing import Any

from ctxagent.agent.proof.runners.results import CaseResult, Report, Status, excerpt
from ctxagent.agent.proof.runners.runner import (
    Call,
    Runner,
    Selection,
    Tests,
    escaped,
    json_object,
    numbered,
    project_path,
    showing,
)
from ctxagent.sandbox.files import ROOT, parents

_STATUSES: dict[str, Status] = {"ok": "passed", "failed": "failed", "ignored": "skipped"}
_DOCTEST = re.compile(r"(.*?) - (?:(.*?) )?\(line (\d+)\).*")
_DOCTEST_ID = re.compile(r"(.*?) - (?:(.*?) )?\(doctest\)")
_EVENT_START = re.compile(r'\{ "type": "(test|suite)"|\{"(reason|ctxagent)":')
_TAKE_A_VALUE = {"-p", "--package", "-F", "--features", "--manifest-path", "--profile", "--target", "--exclude", "-j"}
_TARGETS = re.compile(r"--(lib|bins?|tests?|examples?|benches|bench|all-targets|doc)(=.*)?|-q|--quiet")


class Cargo(Runner):
    name = "cargo"
    program = re.compile(r"(?<![\w./=-])cargo( \+\S+)?( --(locked|offline|frozen))* t(est)?(?![^\s;&|)'\"])")
    has_shim = True

    def instructions(self, selection: Selection) -> dict[str, str]:
        """List the beginnings of the wanted targets' paths, as cargo's messages spell them."""
        texts = {}
        if selection.tests is not None:
            names = [test.partition("::") for test in selection.tests if not _DOCTEST_ID.match(test)]
            targets, wants_doctests = [target for target, _, _ in names], len(names) < len(selection.tests)
            texts["cargo.names"] = "".join(f"{name}\n" for _, _, name in names if name)
        elif selection.files is not None:
            targets = [self._targets_of(file) for file in selection.files if file.endswith(".rs")]
            wants_doctests = any(not re.search(r"(^|/)tests/", file) for file in selection.files)
        else:
            return {}
        texts["cargo.targets"] = "".join(f'"src_path":"{ROOT}/{target}\n' for target in targets)
        return texts if wants_doctests else texts | {"cargo.no-doctests": ""}

    def read(self, log: str, folder: str) -> Report:
        report = Report()
        roots: dict[str, str] = {}
        errors: dict[str, list[str]] = defaultdict(list)
        doctests: dict[str, dict[str, Any]] = {}
        printed: list[str] = []
        target, open_suites, has_run = "", 0, False
        for line in log.split("\n"):
            # What a test's child process prints is not captured, and may lack its line end.
            found = _EVENT_START.search(line)
            event = json_object(line[found.start() :]) if found else {}
            match event:
                case {"reason": "compiler-artifact", "executable": str(program), "target": {"src_path": str(root)}}:
                    roots[program] = project_path(root) or root
                case {"reason": "compiler-message", "message": {"level": "error", "rendered": str(text)}}:
                    root = project_path(event["target"]["src_path"]) or ""
                    is_folder = posixpath.basename(root) in ("lib.rs", "main.rs")
                    errors[posixpath.dirname(root) if is_folder else root].append(text)
                    printed.append(text)
                case {"ctxagent": "binary", "path": str(program)}:
                    target, has_run = roots.get(program, ""), True
                case {"ctxagent": "own harness"}:
                    report.running[target] = None
                case {"ctxagent": "exited", "code": int(code)}:
                    report.add(target, CaseResult("failed" if code else "passed", target, "\n".join(printed[-20:])))
                case {"ctxagent": "ended", "code": int(code)}:
                    report.exit_code = code
                case {"type": "suite", "event": str(state)}:
                    open_suites += 1 if state == "started" else -1
                case {"type": "test", "name": str(name), "event": "started" | "ok" | "failed" | "ignored"}:
                    if _DOCTEST.fullmatch(name):
                        doctests[name] = event
                    else:
                        _record(report, f"{target}::{name}", self._file_of(target, name), event, printed)
                case {} if line and not event:
                    printed.append(line)
        self._record_doctests(report, doctests, folder, printed)
        report.unloadable = {place: excerpt("".join(dict.fromkeys(texts))) for place, texts in errors.items()}
        has_broken_crate = any(posixpath.basename(place) == "src" for place in errors)
        if has_broken_crate and not has_run:
            report.unloadable[""] = next(iter(report.unloadable.values()))
        # In a workspace, one crate that does not compile keeps the others from being tested.
        is_cut_short = has_broken_crate and "[workspace]" in self.snapshot.text(posixpath.join(folder, "Cargo.toml"))
        got_somewhere = report.exit_code == 0 or bool(report.results or errors)
        report.complete = report.exit_code is not None and got_somewhere and not open_suites and not is_cut_short
        report.output = "\n".join(printed)
        return report

    def command_for(self, call: Call, tests: Tests) -> str:
        words = list(call.arguments)
        own, after = (words[: words.index("--")], words[words.index("--") :]) if "--" in words else (words, [])
        options = [
            word
            for previous, word in zip(["", *own], own, strict=False)
            if previous in _TAKE_A_VALUE or (word.startswith("-") and not _TARGETS.fullmatch(word))
        ]
        ignored = [word for word in after if word in ("--ignored", "--include-ignored")]
        by_target: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
        for test in tests:
            root, _, name = test.partition("::")
            if found := _DOCTEST_ID.match(test):
                file, item = escaped(posixpath.basename(found[1])), found[2] or ""
                # rustdoc splits its filters at spaces.
                word = max(item.split(), key=len, default=posixpath.basename(found[1]))
                by_target["--doc",][f"{file} - {escaped(item)} ?\\(line .* ok$"] = word
            else:
                by_target[self._target_options(root)][f"^test {escaped(name)} .*ok$" if name else ""] = name
        commands = []
        for target, names in by_target.items():
            filters = [*([] if target == ("--doc",) else ["--exact"]), *filter(None, names.values())]
            arguments = ["--", *ignored, *filters] if any(names) else []
            commands.append(showing(call.with_arguments(*options, *target, *arguments), list(filter(None, names))))
        return commands[0] if len(commands) == 1 else " && ".join(f"({command})" for command in commands)

    def _package_of(self, file: str) -> str:
        folders = sorted(parents(file), key=len, reverse=True)
        return next((f"{folder}/" for folder in folders if f"{folder}/Cargo.toml" in self.snapshot), "")

    def _has_own_layout(self, package: str) -> bool:
        manifest = self.snapshot.text(f"{package}Cargo.toml")
        return re.search(r"^\s*(autotests\s*=|path\s*=.*\.rs)", manifest, re.MULTILINE) is not None

    def _targets_of(self, file: str) -> str:
        package = self._package_of(file)
        inner = file.removeprefix(package)
        if self._has_own_layout(package) or not inner.startswith(("tests/", "src/")):
            return package
        return file if re.fullmatch(r"tests/[^/]+", inner) else f"{package}{inner.partition('/')[0]}/"

    def _target_options(self, root: str) -> tuple[str, ...]:
        package = self._package_of(root)
        found = re.fullmatch(r"(test|example|bench)e?s/([^/]+?)(/main)?\.rs", root.removeprefix(package))
        if found and not self._has_own_layout(package):
            return f"--{found[1]}", found[2]
        return ("--lib",) if root.endswith("src/lib.rs") else ("--tests",)

    def _file_of(self, target: str, name: str) -> str | None:
        """Follow a test's module path from its target's root to the innermost module that has a file."""
        modules = name.split("::")[:-1]
        for depth in range(len(modules), 0, -1):
            stem = posixpath.join(posixpath.dirname(target), *modules[:depth])
            for path in (f"{stem}.rs", f"{stem}/mod.rs"):
                if path in self.snapshot:
                    return path
        return target or None

    def _record_doctests(
        self, report: Report, events: dict[str, dict[str, Any]], folder: str, printed: list[str]
    ) -> None:
        parsed = sorted(filter(None, map(_DOCTEST.fullmatch, events)), key=lambda found: int(found[3]))
        # rustdoc's paths start at the workspace's root, which is the working folder or above it.
        starts = [folder, *sorted(parents(folder), key=len, reverse=True), ""]
        files = []
        for found in parsed:
            paths = [project_path(found[1], start) or found[1] for start in starts]
            files.append(next((path for path in paths if path in self.snapshot), paths[0]))
        names = [
            f"{file} - {found[2] or ''} (doctest)".replace("  ", " ") for file, found in zip(files, parsed, strict=True)
        ]
        for test, file, found in zip(numbered(names), files, parsed, strict=True):
            _record(report, test, file, events[found[0]], printed)


def _record(report: Report, test: str, file: str | None, event: dict[str, Any], printed: list[str]) -> None:
    if event["event"] == "started":
        report.running[test] = None
        return
    message = f"{event.get('stdout', '')}{event.get('message', '')}".partition("note: run with `RUST_BACKTRACE")[0]
    report.add(test, CaseResult(_STATUSES[event["event"]], file, message, event.get("exec_time", 0)))
    if event["event"] == "failed":
        printed.append(f"test {event['name']} ... FAILED\n{message}")
