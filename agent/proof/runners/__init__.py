"""Running a project's test command in a sandbox, and reading the result of each test."""

from ctxagent.agent.proof.runners.ranking import is_test_module, likely_affected
from ctxagent.agent.proof.runners.results import CaseResult, SuiteRun
from ctxagent.agent.proof.runners.suite import Suite

__all__ = ["CaseResult", "Suite", "SuiteRun", "is_test_module", "likely_affected"]
