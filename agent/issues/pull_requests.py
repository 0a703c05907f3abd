"""Reading a pull request from GitHub: its branches, its open review threads, and the reviews that still stand."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ctxagent.agent.issues import github
from ctxagent.agent.issues.issue import GitHubLink, github_link
from ctxagent.common.errors import InputError

_AFTER = "pageInfo { hasNextPage endCursor }"
_COMMENT = "fullDatabaseId url body bodyHTML diffHunk state isMinimized authorAssociation author { login }"
_OF_PULL_REQUEST = """
query($owner: String!, $name: String!, $number: Int!, $after: String) {
  repository(owner: $owner, name: $name) { pullRequest(number: $number) { %s } }
}"""
_THREADS = _OF_PULL_REQUEST % (
    f"reviewThreads(first: 50, after: $after) {{ {_AFTER} nodes {{"
    " id isResolved isOutdated path diffSide line startLine originalLine originalStartLine"
    f" comments(first: 50) {{ {_AFTER} nodes {{ {_COMMENT} }} }} }} }}"
)
_REVIEWS = _OF_PULL_REQUEST % (
    f"reviews(first: 100, after: $after) {{ {_AFTER} nodes {{"
    " body bodyHTML state isMinimized authorAssociation author { login } } }"
)
_MORE_COMMENTS = f"""
query($id: ID!, $after: String) {{
  node(id: $id) {{ ... on PullRequestReviewThread {{
    comments(first: 100, after: $after) {{ {_AFTER} nodes {{ {_COMMENT} }} }}
  }} }}
}}"""
_OF_THE_TEAM = ("OWNER", "MEMBER", "COLLABORATOR")


class Remote(NamedTuple):
    """A repository's `owner/name`, and the two URLs by which git can reach it."""

    slug: str
    https: str
    ssh: str


@dataclass(frozen=True)
class Pull:
    """An open pull request. `source` holds its `branch`, and is None if that fork has been deleted."""

    repo: github.GitHubRepo
    number: int
    url: str
    target: Remote
    base_branch: str
    source: Remote | None
    branch: str
    head: str

    @property
    def is_from_fork(self) -> bool:
        return self.source is None or self.source.slug != self.target.slug


class Comment(NamedTuple):
    author: str
    is_of_team: bool
    body: str
    html: str


@dataclass(frozen=True)
class Thread:
    """`lines` are of the old side of the diff if it is `on_removed`, and of an older commit if it is `outdated`.

    They are None if the thread is about the whole file. `hunk` ends with the line that was commented on.
    """

    first_comment: int
    url: str
    path: str
    lines: tuple[int, int] | None
    on_removed: bool
    outdated: bool
    hunk: str
    comments: list[Comment]


def find_pull(url: str) -> GitHubLink:
    link = github_link(url)
    if link is None:
        raise InputError(
            f"Only pull requests on {github.host()} can be revised, as {github.server()}/OWNER/NAME/pull/N. "
            "For GitHub Enterprise set GITHUB_SERVER_URL."
        )
    if not link.is_pull_request:
        raise InputError(f"{url} is an issue, and not a pull request. Use `ctxagent solve REPO {url}`.")
    return link


def read_pull(link: GitHubLink) -> Pull:
    """Raises InputError if the pull request is no longer open."""
    if not github.token():
        raise InputError("Reading a pull request's reviews needs a token. Set GITHUB_TOKEN, or run `gh auth login`.")
    pull = link.repo.request(f"/pulls/{link.number}")
    url, base, head = pull["html_url"], pull["base"], pull["head"]
    if pull["merged"]:
        raise InputError(f"{url} has been merged. Describe what is still wrong to `ctxagent solve`.")
    if pull["state"] != "open":
        raise InputError(f"{url} is closed. Reopen it first.")
    target, source = _remote(base["repo"]), head["repo"] and _remote(head["repo"])
    return Pull(github.GitHubRepo(target.slug), link.number, url, target, base["ref"], source, head["ref"], head["sha"])


def open_threads(pull: Pull) -> Iterator[Thread]:
    """Yield the threads that no one has resolved, without hidden comments and those of a review that is not sent."""
    for thread in _nodes(pull, _THREADS, "reviewThreads"):
        if thread["isResolved"]:
            continue
        page = thread["comments"]
        comments = list(page["nodes"])
        while page["pageInfo"]["hasNextPage"]:
            page = github.query(_MORE_COMMENTS, id=thread["id"], after=page["pageInfo"]["endCursor"])["node"][
                "comments"
            ]
            comments += page["nodes"]
        if not (shown := [_comment(each) for each in comments if _is_shown(each)]):
            continue
        first, outdated = comments[0], thread["isOutdated"]
        start, end = map(thread.get, ("originalStartLine", "originalLine") if outdated else ("startLine", "line"))
        lines, on_removed = (start or end, end) if end else None, thread["diffSide"] == "LEFT"
        number = int(first["fullDatabaseId"])
        yield Thread(number, first["url"], thread["path"], lines, on_removed, outdated, first["diffHunk"], shown)


def standing_reviews(pull: Pull) -> list[Comment]:
    """The texts of the reviews that were not dismissed, and whose authors have not approved since."""
    standing: list[Comment] = []
    for review in filter(_is_shown, _nodes(pull, _REVIEWS, "reviews")):
        comment = _comment(review)
        if review["state"] == "APPROVED":
            standing = [each for each in standing if each.author != comment.author]
        elif review["state"] != "DISMISSED" and comment.body.strip():
            standing.append(comment)
    return standing


def _nodes(pull: Pull, query: str, connection: str) -> Iterator[Any]:
    owner, name = pull.repo.slug.split("/")
    after = None
    while True:
        answer = github.query(query, owner=owner, name=name, number=pull.number, after=after)
        page = answer["repository"]["pullRequest"][connection]
        yield from filter(None, page["nodes"])
        if not page["pageInfo"]["hasNextPage"]:
            return
        after = page["pageInfo"]["endCursor"]


def _is_shown(post: Any) -> bool:
    return post is not None and post["state"] != "PENDING" and not post["isMinimized"]


def _comment(post: Any) -> Comment:
    author = (post["author"] or {}).get("login", "a deleted user")
    return Comment(author, post["authorAssociation"] in _OF_THE_TEAM, post["body"], post["bodyHTML"])


def _remote(repo: Any) -> Remote:
    return Remote(repo["full_name"], repo["clone_url"], repo["ssh_url"])
