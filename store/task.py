"""A task: a SWE-bench record, and where its tree and tests come from. `docs/guides/tasks.md` describes it."""

import json
from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from ctxagent.store.trajectory import Record

JUNIT = "junit"
JUNIT_REPORT = "/tmp/junit.xml"
# How the test command of a made task begins if the task's tests run under pytest.
PYTEST = "PYTHONHASHSEED=0 python -m pytest "

TaskKind = Literal["history", "revert", "combined", "removal", "hidden", "procedural"]


def _list(value: Any) -> Any:
    """Older data sets hold their lists as JSON text."""
    return json.loads(value) if isinstance(value, str) else value


Names = Annotated[list[str], BeforeValidator(_list)]
Label = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, int | float) else value)]


def _inside_tree(path: str) -> str:
    if path.startswith("/") or ".." in path.split("/"):
        raise ValueError("it must lie inside the repository")
    return path


class Asset(Record):
    """`url` may also name a file, relative to the task file. `path` is the asset's place in the tree."""

    url: str = ""
    path: Annotated[str, AfterValidator(_inside_tree)] | None = None


Assets = Annotated[
    list[Annotated[Asset, BeforeValidator(lambda value: {"url": value} if isinstance(value, str) else value)]],
    BeforeValidator(lambda value: value or []),
]


class ImageAssets(Record):
    problem_statement: Assets = []
    patch: Assets = []
    test_patch: Assets = []


class Origin(Record):
    """How `tasks make` came by a task. `function` is `path::qualified.name`, and `change` names the bug or commit.

    A task is `weak` if a patch could pass by hard-coding inputs that it can see. None means that nobody found out.
    """

    kind: TaskKind
    function: str
    change: str
    split: Literal["train", "dev", "test"]
    weak: bool | None = None
    committed_at: datetime | None = None


class Task(Record):
    """The tree is that of `image`, `sdist` or `path`, with `bug_patch` applied and `hidden_files` taken out.

    So are the functions in `hidden_tests`, each given as `path::qualified.name`.
    `patch` fixes it. Grading puts what was hidden back, applies `test_patch`, and runs `eval_script` or `test_cmd`.
    With the `log_parser` JUNIT, that command writes its report to JUNIT_REPORT.
    """

    format: Literal[1] = 1  # SWE-bench uses `version` for the repository's.
    instance_id: Annotated[Label, Field(pattern=r"^\w[\w.+@=-]*$", max_length=200)]
    problem_statement: str
    patch: str = ""
    test_patch: str = ""
    FAIL_TO_PASS: Annotated[Names, Field(min_length=1)]
    PASS_TO_PASS: Names = []
    log_parser: str = "parse_log_pytest"
    eval_type: Literal["pass_and_fail", "fail_only"] = "pass_and_fail"
    repo: str = ""
    version: Label = ""
    base_commit: str = ""
    difficulty: str = ""
    image_assets: Annotated[ImageAssets, BeforeValidator(lambda value: _list(value or {}))] = ImageAssets()

    image: str | None = None
    eval_script: str | None = None
    sdist: str | None = None
    sdist_sha256: str | None = None
    path: str | None = None
    python: Annotated[str, Field(pattern=r"^3\.\d+(\.\d+)?$")] | None = None
    pip: Names | None = None
    setup: str | None = None
    setup_inputs: Names | None = None
    test_cmd: str | None = None

    bug_patch: str = ""
    hidden_files: Names = []
    hidden_tests: Names = []
    origin: Origin | None = None

    @model_validator(mode="after")
    def _is_runnable(self) -> Self:
        if not (self.image or self.sdist or self.path):
            raise ValueError("it needs one of `image`, `sdist` and `path`")
        if not (self.test_cmd or self.eval_script):
            raise ValueError("it needs `test_cmd` or `eval_script`")
        return self
