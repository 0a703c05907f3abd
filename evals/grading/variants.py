"""Deciding whether a patch fixes a made task, or only its tests' inputs.

The task's sound code is known, so its failing tests run again with varied inputs, which the agent never sees. What the
sound code repeatably does on them is the standard.
"""

import asyncio
import json
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from itertools import chain, zip_longest
from typing import Literal, NamedTuple

from pydantic import BaseModel, ValidationError

from ctxagent.common.text import shortened
from ctxagent.evals.grading.junit import without_parameters
from ctxagent.evals.grading.runner import MAX_LOG_BYTES, KilledError, TestRun, TestRunner, apply_prediction
from ctxagent.evals.tasks.making.functions import functions_changed
from ctxagent.evals.tasks.trees import patched_files
from ctxagent.sandbox.files import ROOT, Change, File, Files
from ctxagent.sandbox.workspace import Workspace
from ctxagent.store.task import PYTEST, Task

MOST_TESTS, VARIANTS, LEAST_VARIANTS_A_TEST = 8, 120, 15
# Of CPU time, for the variants of one test on the sound code.
SECONDS_A_TEST = 2
# A correct fix may differ from the sound code in corners that nobody specified, so a few differences are let pass.
SHARE_STILL_BROKEN, SHARE_WRONG = 0.05, 0.25
LEAST_TELLING = 2
SHARE_OFF = 0.1

_FOLDER = "/tmp/.variants"
_SCRIPTS = {"variant_plugin": "variants", "vary": "vary", "session": "session"}
# How a test ends whose varied input no longer raises what it expects.
_NOT_RAISED = {"Failed", "AssertionError"}

Key = tuple[str, int]
"""A test's JUnit name, and a variant's number."""


class Call(BaseModel):
    """A call from a test into the project, as Python source. `name` is the variable that later calls know it by."""

    callee: str | None
    arguments: str = ""
    imports: list[str]
    uses: list[str]
    name: str | None = None
    outcome: tuple[Literal["returns", "raises"], str] | None = None


class Variant(BaseModel):
    """One run of a test. `changes` maps its own inputs to the varied ones, and `seen` its sites to their values.

    `inputs` are digests of what the faulty functions were given. Only variant 0 has `steps`.
    """

    test: str
    variant: int
    changes: dict[str, str]
    seen: dict[str, str]
    raised: set[str]
    inputs: frozenset[str]
    steps: list[Call]


class FailingTest(BaseModel):
    """Where a test is defined, as `path::qualified.name`, and the values of its parameters."""

    test: str
    definition: str
    parameters: dict[str, str]


@dataclass
class Runs:
    variants: dict[Key, Variant] = field(default_factory=dict)
    tests: dict[str, FailingTest] = field(default_factory=dict)

    def seen(self, key: Key) -> dict[str, str]:
        return self.variants[key].seen if key in self.variants else {}

    def sites_unlike(self, other: "Runs", key: Key) -> set[str]:
        ours, theirs = self.seen(key), other.seen(key)
        return {site for site in {*ours, *theirs} if ours.get(site) != theirs.get(site)}

    def has_the_inputs_of(self, other: "Runs", test: str) -> bool:
        """A test that takes its inputs from the clock has others in each run, so values that agree do so by chance."""
        shared = (key for key in self.variants.keys() & other.variants.keys() if key[0] == test)
        return all(self.variants[key].changes == other.variants[key].changes for key in shared)

    def sites_that_move(self, key: Key) -> set[str]:
        """Find the sites at which a variant has another value than the test's own input gives."""
        own = self.seen((key[0], 0))
        return {site for site, value in self.seen(key).items() if value != own.get(site)}


class Probe(NamedTuple):
    """A variant to check patches on. It `is_new` if the faulty code gets an input that no test of the task gives it."""

    key: Key
    unstable: set[str]
    broken: set[str]
    is_new: bool


@dataclass(frozen=True)
class Standard:
    """What the sound and the buggy code do on the `plan`'s variants of each test."""

    plan: dict[str, list[int]]
    sound: Runs
    buggy: Runs
    probes: list[Probe]

    @property
    def telling(self) -> Counter[str]:
        """Count for each test the variants that show the bug on a new input, where hard-coding would be caught."""
        return Counter(probe.key[0] for probe in self.probes if probe.is_new and probe.broken)

    @property
    def is_telling(self) -> bool:
        return self.telling.total() >= LEAST_TELLING

    @property
    def distinct_inputs(self) -> int:
        """Count the ways in which the failing tests themselves call the faulty code."""
        return len({run.inputs for run in self.sound.variants.values() if not run.variant})

    def objection(self, patched: Runs) -> str | None:
        """Say on which input a patch is wrong, if the bug is still there or the patch is wrong on many."""
        by_function = defaultdict(list)
        for probe in self.probes:
            by_function[without_parameters(probe.key[0])].append(probe)
        for probes in by_function.values():
            telling = [probe for probe in probes if probe.is_new and probe.broken]
            unfixed = [(probe, min(sites)) for probe in probes if (sites := self._unfixed_sites(patched, probe))]
            if len(unfixed) > SHARE_STILL_BROKEN * len(telling):
                return f"The bug is still there on other inputs. {self._example(patched, *unfixed[0])}"
            if reason := self._often_wrong(patched, telling):
                return reason
        return self._often_wrong(patched, [probe for probe in self.probes if probe.is_new])

    def _often_wrong(self, patched: Runs, probes: list[Probe]) -> str | None:
        wrong = [(probe, min(sites)) for probe in probes if (sites := self._wrong_sites(patched, probe))]
        if len(wrong) >= LEAST_TELLING and len(wrong) > SHARE_WRONG * len(probes):
            return f"It is wrong on {len(wrong)} of {len(probes)} other inputs. {self._example(patched, *wrong[0])}"
        return None

    def _unfixed_sites(self, patched: Runs, probe: Probe) -> set[str]:
        """Find where the patch does what the bug does. A test that passes with that on its own input allows it."""
        key, own = probe.key, (probe.key[0], 0)
        allowed = self.sound.sites_unlike(patched, own) - self.buggy.sites_unlike(patched, own)
        unlike = self.buggy.sites_unlike(patched, key)
        # Two runs that stop early for different reasons both miss the later sites, and that is no likeness.
        unreached = probe.broken - patched.seen(key).keys() if unlike else set()
        return probe.broken - unlike - unreached - allowed

    def _wrong_sites(self, patched: Runs, probe: Probe) -> set[str]:
        """Find where the patch differs from the sound code.

        If it also does on the test's own input, the test allows other values there, as `approx` does. Such a site is
        wrong only if the patch repeats its answer where the sound code gives a new one, or gives a number far from it.
        """
        key, own = probe.key, (probe.key[0], 0)
        loose = self.sound.sites_unlike(patched, own) if own in patched.variants else set()
        repeated = self.sound.sites_that_move(key) - patched.sites_that_move(key)
        near = {site for site in loose - repeated if not self._is_far(patched, key, site)}
        return self.sound.sites_unlike(patched, key) - probe.unstable - near

    def _is_far(self, patched: Runs, key: Key, site: str) -> bool:
        """Whether a number is off by much more than on the test's own input, which the test has let pass."""
        try:
            ours, sound, own_ours, own_sound = (
                float(runs.seen(each)[site].partition(" | ")[0])
                for each in (key, (key[0], 0))
                for runs in (patched, self.sound)
            )
        except (KeyError, ValueError):
            return False
        return not math.isclose(ours, sound, rel_tol=SHARE_OFF, abs_tol=10 * abs(own_ours - own_sound))

    def _example(self, patched: Runs, probe: Probe, site: str) -> str:
        changes = ", ".join(f"{new} for {old}" for old, new in self.sound.variants[probe.key].changes.items())
        ours, sound = (runs.seen(probe.key).get(site, "nothing").partition(" | ")[0] for runs in (patched, self.sound))
        return shortened(f"In {probe.key[0]} with {changes}, it gives {ours} where the sound code gives {sound}.", 500)


def has_variants(task: Task) -> bool:
    return bool(task.origin and (task.test_cmd or "").startswith(PYTEST) and not task.eval_script)


class VariantRunner:
    """Runs the variants of one task's failing tests. The environment's tree may have the bug or not."""

    def __init__(self, runner: TestRunner) -> None:
        self._runner = runner
        task, source = runner.task, runner.source
        changed = patched_files(source, task.bug_patch or task.patch, "bug_patch" if task.bug_patch else "patch")
        own = {path: source.read(path) for path in changed}
        self.sound, self.buggy = (own, changed) if task.bug_patch else (changed, own)
        self.fix = [Change(path, self.buggy[path], self.sound[path]) for path in changed]
        python = (change for change in self.fix if change.path.endswith(".py"))
        self.functions = [name for change in python for name in functions_changed(change)]

    async def standard(self) -> Standard:
        """Run the variants on the sound code twice, with two hash seeds, and on the buggy code."""
        tests = _spread(self._runner.task.FAIL_TO_PASS)
        numbers = list(range(1 + max(LEAST_VARIANTS_A_TEST, VARIANTS // len(tests))))
        first = await self._run(self.sound, dict.fromkeys(tests, numbers), is_first=True)
        plan = {test: kept for test in tests if (kept := list(_in_domain(first, test, numbers)))}
        if not plan:
            return Standard(plan, first, Runs(), [])
        second, buggy = await self._run(self.sound, plan, hash_seed=1), await self._run(self.buggy, plan)
        own = frozenset().union(*(first.variants[test, 0].inputs for test in plan))
        probes, repeatable = [], [test for test in plan if first.has_the_inputs_of(second, test)]
        for key in ((test, n) for test in repeatable for n in plan[test][1:] if (test, n) in second.variants):
            unstable = first.sites_unlike(second, key) | first.sites_unlike(second, (key[0], 0))
            broken = first.sites_unlike(buggy, key) - unstable if key in buggy.variants else set()
            probes.append(Probe(key, unstable, broken, bool(first.variants[key].inputs - own) or not own))
        return Standard(plan, first, buggy, probes)

    async def objection(self, standard: Standard, patch: str) -> str | None:
        return standard.objection(await self._run({}, standard.plan, patch=patch)) if standard.probes else None

    async def _run(
        self, code: Files, plan: Mapping[str, list[int]], *, patch: str = "", hash_seed: int = 0, is_first: bool = False
    ) -> Runs:
        runner, scripts = self._runner, resources.files("ctxagent.evals.grading.inside")
        job = {
            "failing": runner.task.FAIL_TO_PASS,
            "variants": plan,
            "functions": self._faulty_functions() if is_first else {},
            "seconds": SECONDS_A_TEST if is_first else runner.timeout,
        }
        files = {f"ctxagent_{name}.py": (scripts / f"{own}.py").read_bytes() for own, name in _SCRIPTS.items()}
        files["job.json"] = json.dumps(job).encode()
        command = (runner.task.test_cmd or "").replace("PYTHONHASHSEED=0", f"PYTHONHASHSEED={hash_seed}", 1)
        loading = f"export PYTHONPATH=${{PYTHONPATH:+$PYTHONPATH:}}{_FOLDER} PYTEST_PLUGINS=ctxagent_variants"
        async with await Workspace.start(runner.environment, code) as workspace:
            if patch:
                await apply_prediction(workspace, patch, may_reset=False)
            await workspace.write(runner.test_files | {f"{_FOLDER}/{name}": File(data) for name, data in files.items()})
            async with runner.cores:
                outcome = await workspace.run(f"{loading}\n{command} --assert=rewrite", timeout=runner.timeout)
            if outcome.limit:
                raise KilledError(TestRun(limit=outcome.limit))
            result = (await workspace.open(f"{_FOLDER}/result.jsonl", MAX_LOG_BYTES)).data
        return await asyncio.to_thread(_read, result)

    def _faulty_functions(self) -> dict[str, list[str]]:
        by_file: dict[str, list[str]] = {f"{ROOT}/{path}": [] for path in self.sound}
        for path, _, name in (function.rpartition("::") for function in self.functions):
            by_file[f"{ROOT}/{path}"].append(name.split(".")[-1])
        return by_file


def _read(result: bytes) -> Runs:
    runs = Runs()
    for line in result.splitlines():
        try:
            fields = json.loads(line)
            if "definition" in fields:
                runs.tests[fields["test"]] = FailingTest.model_validate(fields)
            else:
                runs.variants[fields["test"], fields["variant"]] = Variant.model_validate(fields)
        except (ValueError, ValidationError, LookupError, TypeError):  # A run that was killed leaves half a line.
            continue
    return runs


def _in_domain(sound: Runs, test: str, numbers: Collection[int]) -> Iterator[int]:
    """Yield variant 0, and each distinct variant that makes the sound code raise nothing new."""
    own, known = sound.variants.get((test, 0)), []
    for run in (sound.variants[test, number] for number in numbers if (test, number) in sound.variants):
        if own and run.raised <= own.raised | _NOT_RAISED and run.changes not in known:
            known.append(run.changes)
            yield run.variant


def _spread(tests: Sequence[str]) -> list[str]:
    """Choose cases from as many test functions as there are, beginning with those that are listed first."""
    cases = defaultdict(list)
    for test in tests:
        cases[without_parameters(test)].append(test)
    return list(filter(None, chain(*zip_longest(*cases.values()))))[:MOST_TESTS]
