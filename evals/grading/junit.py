"""Test results from JUnit XML, which most runners can write."""

from xml.etree import ElementTree

_OUTCOMES = {"failure": "FAILED", "error": "ERROR", "skipped": "SKIPPED"}


def parse_junit(report: bytes) -> dict[str, str]:
    """From `classname::name` to PASSED, FAILED, ERROR or SKIPPED. Empty if the report is missing or broken."""
    try:
        root = ElementTree.fromstring(report)
    except ElementTree.ParseError:
        return {}
    statuses: dict[str, str] = {}
    for case in root.iter("testcase"):
        name = f"{case.get('classname', '')}::{case.get('name', '')}"
        outcome = next((status for tag, status in _OUTCOMES.items() if case.find(tag) is not None), "PASSED")
        if statuses.get(name, "PASSED") == "PASSED":  # Of two tests with one name, a failure counts.
            statuses[name] = outcome
    return statuses
