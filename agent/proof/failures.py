"""Reading from a command's output how it failed."""

import re

from ctxagent.sandbox.workspace import TIMED_OUT
from ctxagent.store.trajectory import FailureKind, ProofRun

_ASSERTION = re.compile(
    r"^\W*(E\s+)?\w*Assertion\w*(Error|Failed)\b| - (assert |AssertionError)|^E\s+(assert |Failed: )|ERR_ASSERTION"
    r"|[Aa]ssertion .*failed|^Expected( nothing|:)|^\s*expect\(|^FAIL: |^\s+\w+_test\.go:\d+: |\.\.\. (F\b|f\b)"
)
_MISSING_NAME = re.compile(
    r"\b(ImportError|ModuleNotFoundError|NameError|ReferenceError|ERR_MODULE_NOT_FOUND)\b"
    r"|AttributeError: (?!'NoneType').*has no attribute|unexpected keyword argument|is not a (function|constructor)"
    r"|[Cc]annot find (module|function|value|type|symbol|macro|name)|does not provide an export|no exported member"
    r"|no (method|function|variant|field).* (named|found)|unresolved import|failed to resolve|Failed to (load|resolve)"
    r"|undefined reference|\bundefined: |undeclared|implicit declaration|No module named|No rule to make target"
    r"|can't open file|command not found|^(ba)?sh: .*No such file|ERROR: (file or directory )?not found"
)
_ERROR = re.compile(
    r"^\W*(E\s+)?[\w.]*(Error|Exception)\b(?! raised)| - \w+(Error|Exception)\b|^error(\[\w+\])?: "
    r"(?!test failed|could not compile)|: (fatal )?error\b|panicked at|^panic: |Segmentation fault"
)
_LOWEST_SIGNAL_CODE = 126


def failure_kind(run: ProofRun) -> FailureKind:
    """Name the strongest evidence in a failed run. A wrong value says more than a crash, and that more than a name."""
    if run.exit_code == TIMED_OUT:
        return "timeout"
    lines = run.output.split("\n")
    if any(_ASSERTION.search(line) and not _MISSING_NAME.search(line) for line in lines):
        return "assertion"
    missing = [line for line in lines if _MISSING_NAME.search(line)]
    # A runner's summary repeats an error, but may cut its message short.
    repeated = {name for line in missing for name in re.findall(r"\w+Error\b", line)} | {"Error: "}
    errors = [line for line in lines if _ERROR.search(line) and line not in missing]
    if missing and all(any(name in line for name in repeated) or "error" in line for line in errors):
        return "missing_name"
    # A command that prints no error and exits by itself has compared something, as `grep` and `test` do.
    return "error" if errors or "Traceback" in run.output or run.exit_code >= _LOWEST_SIGNAL_CODE else "assertion"
