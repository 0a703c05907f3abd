import pytest

from support.repos import write_files


@pytest.mark.parametrize(
    ("prompt", "issue", "listed"),
    [
        ("bare", "test_calc fails.", "holds: calc.py, tests/test_calc.py, and more"),
        ("bare", "Something fails.", "holds: calc.py, other/, tests/"),
        ("full", "test_calc fails.", "holds: calc.py, other/, tests/"),
    ],
)
def test_in_a_large_repository_a_tiny_model_is_named_the_files_that_the_issue_hints_at(
    run, repo, prompt, issue, listed
):
    write_files(repo, {"tests/test_calc.py": "", **{f"other/m{number}.py": "" for number in range(40)}})
    assert run(issue=issue, agent={"prompt": prompt}).trajectory.briefing.task_prompt.endswith(listed)
