"""What the word that a user gives as ISSUE stands for."""

import os
import re
import sys
from pathlib import Path

from ctxagent.agent.issues.issue import MAX_ISSUE_BYTES, decode_issue


def issue_source(argument: str) -> str | Path | int:
    if argument == "-":
        return decode_issue(sys.stdin.buffer.read(MAX_ISSUE_BYTES + 1), "Standard input")
    if re.fullmatch(r"#?[0-9]{1,9}", argument) and not os.path.isfile(argument):
        return int(argument.lstrip("#"))
    # A mistyped file name must not be taken for the issue's text.
    names_a_file = re.fullmatch(r"(?!https?://)(\S+\.(md|txt|rst)|[.~]{0,2}/\S+)", argument)
    return Path(argument) if names_a_file or (os.path.exists(argument) and not os.path.isdir(argument)) else argument
