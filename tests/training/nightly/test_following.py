"""Held-out tasks keep up with their repository."""

from ctxagent.common.records import updated
from ctxagent.evals.tasks.making.repository import SourceRepo
from ctxagent.store.task import Origin, Task
from ctxagent.training.nightly.following import outdated
from support.repos import git, make_repo, write_files


def test_a_task_is_retired_when_its_function_changes_and_the_oldest_few_when_anything_does(tmp_path):
    code = {name: f"def {name}():\n    return 1\n" for name in ("same", "changed", "gone")}
    repo = make_repo(tmp_path, {"a.py": "".join(code.values())})
    first = git(repo, "rev-parse", "HEAD").strip()
    fields = {"problem_statement": "", "FAIL_TO_PASS": ["t"], "test_cmd": "true", "bug_patch": "a diff", "repo": "r"}
    origins = [
        Origin(kind="hidden", function=f"a.py::{n}", change="", split="dev", weak=False)
        for n in ["same"] * 18 + [*code][1:]
    ]
    tasks = [
        Task(instance_id=str(n), path=str(repo), base_commit=first, origin=o, **fields) for n, o in enumerate(origins)
    ]
    assert outdated(tasks, SourceRepo("r", repo, first)) == set()
    write_files(repo, {"a.py": "import os\n" + code["same"] + code["changed"].replace("1", "2")})
    git(repo, "commit", "--quiet", "--all", "--message=Change")
    assert outdated(tasks, SourceRepo("r", repo, git(repo, "rev-parse", "HEAD").strip())) == {"0", "18", "19"}
    today = SourceRepo("r", repo, git(repo, "rev-parse", "HEAD").strip())
    refilled = [*tasks[1:18], *(updated(task, base_commit=today.commit) for task in tasks[:3])]
    assert outdated(refilled, today) == set()
    assert outdated([updated(tasks[5], origin=updated(origins[5], weak=None))], today) == {"5"}
