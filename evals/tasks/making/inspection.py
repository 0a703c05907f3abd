"""What varied inputs show of a new task: whether a hard-coded patch would be caught, and how a user would meet it."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ctxagent.evals.grading.junit import function_of
from ctxagent.evals.grading.runner import KilledError, TestRunner
from ctxagent.evals.grading.variants import Standard, VariantRunner, has_variants
from ctxagent.evals.tasks.making.examples import Example, confirmed, examples_in
from ctxagent.evals.tasks.making.functions import Module
from ctxagent.evals.tasks.making.issue_text import (
    FailedTest,
    gives_away,
    listing,
    names_function,
    quoting,
    report_of,
    values_of,
)
from ctxagent.sandbox.contract import Environment
from ctxagent.store.task import Task

MOST_PROBLEMS = 4


class IssueText(NamedTuple):
    """An issue, and the JUnit name of the test that it was made from. It reports so many `problems`."""

    text: str
    test: str
    problems: int = 1


@dataclass(frozen=True)
class Inspection:
    """`examples` that do not name the faulty `functions` come first. Without pytest there is only the `task`."""

    task: Task
    standard: Standard | None = None
    functions: Sequence[str] = ()
    examples: Sequence[Example] = ()
    test_modules: dict[str, Module] = field(default_factory=dict)

    @property
    def definitions(self) -> list[str]:
        """Where the failing tests are defined, as `path::qualified.name`."""
        return sorted({test.definition for test in self.standard.sound.tests.values()}) if self.standard else []

    @property
    def has_indirect_example(self) -> bool:
        return bool(self.examples) and not names_function(self.examples[0].code, self.functions)

    def is_weak(self, *, hidden: bool, problems: int = 1) -> bool:
        """Whether a patch could pass by hard-coding the inputs in the issue and those of the tests that it can read."""
        if self.standard and self.standard.is_telling:
            return False
        inputs = self.standard.distinct_inputs if self.standard else len(self.task.FAIL_TO_PASS)
        return not hidden or inputs <= problems

    def issue(self, failures: Sequence[FailedTest], *, hidden: bool) -> IssueText | None:
        """Choose the best issue that does not give the fix away, and if possible does not name a faulty function.

        If the tests are `hidden`, the issue alone must lead to the bug. Otherwise the agent can also run them.
        """
        task, issues = self.task, []
        for example in self.examples:
            unnamed = self.functions if example.is_recognisable or not hidden else ()
            issues.append(IssueText(report_of([example], task.instance_id, unnamed), example.test))
        completed = list(map(self._completed, failures[:20]))
        issues += [IssueText(quoting(failure), failure.name) for failure in completed]
        issues += [IssueText(values_of(each), each.name) for each in completed if each.parameters and not hidden]
        fair = [issue for issue in issues if not gives_away(issue.text, task.patch)]
        return min(fair, key=lambda issue: names_function(issue.text, self.functions), default=None)

    def issue_on_each_test(self, failures: Sequence[FailedTest]) -> IssueText | None:
        """Report one case of each hidden test function. A fix may do several things, and each must be asked for."""
        issues = []
        for group in by_function(failures):
            examples = [each for each in self.examples if any(each.test == failure.name for failure in group)]
            if not (issue := replace(self, examples=examples).issue(group, hidden=True)):
                return None
            issues.append(issue)
        texts = list(dict.fromkeys(issue.text for issue in issues))
        return IssueText(listing(texts), issues[0].test, len(texts))

    def _completed(self, failure: FailedTest) -> FailedTest:
        """Add the test's parameters, and its source if it inherits that from a class elsewhere."""
        if not self.standard or not (found := self.standard.sound.tests.get(failure.name)):
            return failure
        module = self.test_modules.get(found.definition.partition("::")[0])
        return replace(failure, test=found.definition, module=module, parameters=found.parameters)


def by_function(failures: Sequence[FailedTest]) -> list[list[FailedTest]]:
    """Group the cases of each test function, whichever class has inherited it."""
    groups = defaultdict(list)
    for failure in failures:
        groups[function_of(failure.name)].append(failure)
    return list(groups.values())


async def inspect_task(task: Task, environment: Environment, timeout: float) -> Inspection | None:
    """Run a task's variants and examples in the environment of its source tree.

    None if the variants reach a limit of the sandbox, since no patch of such a task could be graded.
    """
    if not has_variants(task):
        return Inspection(task)
    source = environment.snapshot
    runner = await asyncio.to_thread(TestRunner, task, source, environment, False, timeout, asyncio.Semaphore())
    variants = await asyncio.to_thread(VariantRunner, runner)
    try:
        standard = await variants.standard()
    except KilledError:
        return None
    functions = variants.functions
    examples = await confirmed(list(examples_in(standard)), environment, variants.sound, variants.buggy)
    examples.sort(key=lambda each: (names_function(each.code, functions), len(each.setup)))
    paths = {test.definition.partition("::")[0] for test in standard.sound.tests.values()}
    files = {path: runner.test_files.get(path) or source.read(path) for path in paths if not path.startswith("..")}
    modules = {path: Module(path, file.data) for path, file in files.items() if file}
    return Inspection(task, standard, functions, examples, modules)
