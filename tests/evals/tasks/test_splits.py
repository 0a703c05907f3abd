import pytest

from ctxagent.evals.tasks.splits import is_evaluation_task
from support import offline


@pytest.mark.parametrize(
    ("instance_id", "repo", "expected"),
    [
        ("django__django-11099", "", True),
        ("scikit-learn__scikit-learn-10297_2", "", True),
        ("django__django-10097__run-1", "", True),
        ("11099", "django/django", True),
        ("11099", "acme/shop", False),
        ("python__mypy-15976", "python/mypy", False),
        ("django.slugify.flip-0123456789", "django/django", False),
        ("django.commit-123456789012", "django", False),
        ("pallets__flask.bc098406.pr_5", "pallets/flask", False),
        ("", "", False),
    ],
)
def test_only_pull_requests_of_swe_bench_repositories_count(instance_id, repo, expected):
    assert is_evaluation_task(instance_id, repo) == expected


def test_all_of_verified_counts():
    rows = offline.rows("verified.jsonl") or pytest.skip("SWEBENCH_DATA holds no verified.jsonl")
    assert all(is_evaluation_task(row["instance_id"]) for row in rows)
