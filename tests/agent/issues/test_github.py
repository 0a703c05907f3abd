"""The answers that GitHub's API documents, other than success."""

import time

import pytest

from ctxagent.agent.issues import github
from ctxagent.store import InputError
from support.servers import Http, JsonServer

REPO = github.GitHubRepo("acme/calc")
CREATED = Http(201, {"html_url": "https://github.example/acme/calc/pull/8"})


@pytest.fixture
def answering(monkeypatch):
    """A server that gives these answers in turn, and the last one from then on. Pauses are noted, and not made."""

    def answering(*answers):
        left = list(answers)
        server = JsonServer(lambda request: left.pop(0) if left[1:] else left[0])
        server.pauses = []
        monkeypatch.setattr(github.interrupted, "wait", server.pauses.append)
        monkeypatch.setenv("GITHUB_API_URL", server.root)
        monkeypatch.setenv("GITHUB_TOKEN", "ghp_token")
        return server

    return answering


def open_draft():
    return REPO.open_pull_request(title="Fix", body="", head="fix", base="main", draft=True)


def test_a_short_rate_limit_and_a_failing_server_are_waited_out(answering):
    limited = Http(403, {"message": "You have exceeded a secondary rate limit."}, {"retry_after": 7})
    with answering(limited, Http(502, "<html>"), {"default_branch": "trunk"}) as server:
        assert REPO.default_branch() == "trunk"
    assert server.pauses == [7, 4]


def test_where_the_plan_has_no_drafts_the_title_warns(answering):
    refusal = Http(422, {"message": "Draft pull requests are not supported in this repository."})
    with answering(refusal, CREATED) as server:
        assert open_draft().endswith("/pull/8")
    assert [(r.body["title"], r.body["draft"]) for r in server.requests] == [("Fix", True), ("[Unproven] Fix", False)]


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (
            Http(422, {"message": "Validation Failed", "errors": [{"field": "base", "code": "invalid"}]}),
            "`base` is inv",
        ),
        (Http(422, {"message": "Validation Failed", "errors": ["No commits between"]}), "Failed: No commits"),
        (
            Http(403, {"message": "GitHub Actions is not permitted to create or approve pull requests."}),
            "Workflow perm",
        ),
        (Http(403, {"message": "Not accessible"}, {"x_accepted_github_permissions": "pull_requests=write"}), "s=write"),
        (Http(403, {}, {"x_ratelimit_remaining": 0, "x_ratelimit_reset": int(time.time()) + 86400}), r"in \d+ min"),
        (Http(502, "<html>"), "502 .Bad Gateway"),
        (Http(404, []), "404 .Not Found"),
    ],
)
def test_a_refusal_names_its_cause_and_is_not_sent_again(answering, answer, message):
    with answering(answer) as server, pytest.raises(InputError, match=message):
        open_draft()
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("server", "root"),
    [
        ("https://github.com", "https://api.github.com"),
        ("https://acme.ghe.com", "https://api.acme.ghe.com"),
        ("https://github.example:8443/", "https://github.example:8443/api/v3"),
    ],
)
def test_where_the_api_is(monkeypatch, server, root):
    monkeypatch.setenv("GITHUB_SERVER_URL", server)
    assert github.api_root() == root
