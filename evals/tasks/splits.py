"""What stays out of training: the held-out splits, and SWE-bench. Changing a rule here leaks tasks into training."""

import re
from collections.abc import Iterable

from ctxagent.common.digests import digest_of_value
from ctxagent.store.pair import Split

SPLITS: tuple[Split, ...] = ("train", "dev", "test")


def split_of(function: str) -> Split:
    """Assign `path::qualified.name` a split by its name alone, so that a function keeps it when it moves."""
    path, _, name = function.rpartition("::")
    share = int(digest_of_value(name or path, 16), 16) % 100
    return "train" if share < 70 else "dev" if share < 85 else "test"


def most_held_out(functions: Iterable[str]) -> str:
    """Pick the function whose split a fix takes: it is trained on only if all of its functions are."""
    return max(functions, key=lambda function: SPLITS.index(split_of(function)))


# SWE-bench's test split, of which Verified and Lite are parts, draws on these alone.
SWE_BENCH_REPOSITORIES = frozenset(
    {
        "astropy/astropy",
        "django/django",
        "matplotlib/matplotlib",
        "mwaskom/seaborn",
        "pallets/flask",
        "psf/requests",
        "pydata/xarray",
        "pylint-dev/pylint",
        "pytest-dev/pytest",
        "scikit-learn/scikit-learn",
        "sphinx-doc/sphinx",
        "sympy/sympy",
    }
)

_PULL_REQUEST = re.compile(r"(?:(?:(?P<owner>[\w-]+?)__)?(?P<name>[\w-]+?)-)?\d+(?:[_-][\w-]*)?")


def is_evaluation_task(instance_id: str, repo: str = "") -> bool:
    """Whether this names a pull request of a SWE-bench repository, as `django__django-11099` does.

    It errs on the safe side: such a pull request counts even if SWE-bench left it out. Bugs that were put into
    those repositories (by `tasks make` or SWE-smith) have dots in their ids, and do not count.
    """
    found = _PULL_REQUEST.fullmatch(instance_id.lower())
    if not found:
        return False
    if found["owner"]:
        return f"{found['owner']}/{found['name']}" in SWE_BENCH_REPOSITORIES
    return repo.lower() in SWE_BENCH_REPOSITORIES and found["name"] in (None, repo.lower().partition("/")[2])
