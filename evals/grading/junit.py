"""Test results from JUnit XML, which most runners can write."""

import re
from xml.etree import ElementTree

_OUTCOMES = {"failure": "FAILED", "error": "ERROR", "skipped": "SKIPPED"}

Cases = list[tuple[str, ElementTree.Element]]


def statuses_of(cases: Cases) -> dict[str, str]:
    """From `classname::name` to PASSED, FAILED, ERROR or SKIPPED."""
    statuses: dict[str, str] = {}
    for name, case in cases:
        outcome = next((status for tag, status in _OUTCOMES.items() if case.find(tag) is not None), "PASSED")
        if statuses.get(name, "PASSED") == "PASSED":  # Of two tests with one name, a failure counts.
            statuses[name] = outcome
    return statuses


def failure_messages(cases: Cases) -> dict[str, str]:
    """What each test that failed said, without the addresses of objects, which differ from run to run."""
    problems = ((name, each) for name, case in cases for each in case if each.tag in ("failure", "error"))
    return {name: re.sub(r"0x[0-9a-f]{6,}", "", each.get("message") or each.text or "") for name, each in problems}


def without_parameters(name: str) -> str:
    return name.partition("[")[0]


def function_of(name: str) -> str:
    return without_parameters(name).rpartition("::")[2]


def cases_in(report: bytes) -> Cases:
    """List a report's tests by name. There are none if the report is missing or broken."""
    try:
        root = ElementTree.fromstring(report)
    except ElementTree.ParseError:
        return []
    return [(f"{case.get('classname', '')}::{case.get('name', '')}", case) for case in root.iter("testcase")]
