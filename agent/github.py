"""The little of GitHub's REST API that is needed: reading an issue and opening a pull request."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import httpx

from ctxagent.agent.image_links import links_in
from ctxagent.store.errors import InputError

_COMMENTS_PER_PAGE = 100
_COMMENT_PAGES = 10


def server() -> str:
    """The one host that the token is for. GitHub Enterprise sets the same variables that its runners do."""
    return os.environ.get("GITHUB_SERVER_URL") or "https://github.com"


def host() -> str:
    return urlsplit(server()).hostname or ""


def token() -> str | None:
    if found := os.environ.get("GITHUB_TOKEN") or os.environ.get("GH_TOKEN"):
        return found.strip()
    if shutil.which("gh"):
        return subprocess.run(["gh", "auth", "token", "-h", host()], capture_output=True, text=True).stdout.strip()
    return None


@dataclass(frozen=True)
class GitHubRepo:
    """`slug` is `owner/name`."""

    slug: str

    @classmethod
    def of_remote(cls, url: str | None) -> "GitHubRepo | None":
        pattern = rf"(?:\w+://)?(?:[^@/]+@)?{re.escape(host())}(?::\d+)?[:/]([\w.-]+/[\w.-]+?)(?:\.git)?/?"
        found = re.fullmatch(pattern, url or "")
        return cls(found[1]) if found else None

    def issue(self, number: int) -> tuple[str, str, list[str]]:
        """The issue's text with its comments, its URL, and the links of the images in them."""
        issue = self._request(f"/issues/{number}")
        parts = [f"{issue['title']}\n\n{issue.get('body') or ''}".strip()]
        posts = [issue]
        for page in range(1, _COMMENT_PAGES + 1):
            comments = self._request(f"/issues/{number}/comments?per_page={_COMMENTS_PER_PAGE}&page={page}")
            posts += comments
            for comment in comments:
                author = (comment.get("user") or {}).get("login", "a deleted user")
                parts.append(f"Comment by {author}:\n{comment.get('body') or ''}".strip())
            if len(comments) < _COMMENTS_PER_PAGE:
                break
        links = [link for post in posts for link in links_in(post.get("body") or "", post.get("body_html"))]
        return "\n\n".join(parts), issue["html_url"], links

    def default_branch(self) -> str:
        return str(self._request("")["default_branch"])

    def open_pull_request(self, *, title: str, body: str, head: str, base: str, draft: bool) -> str:
        request = {"title": title, "body": body, "head": head, "base": base, "draft": draft}
        return str(self._request("/pulls", request)["html_url"])

    def _request(self, path: str, body: object = None) -> Any:
        default_api = "https://api.github.com" if host() == "github.com" else f"https://{host()}/api/v3"
        url = f"{(os.environ.get('GITHUB_API_URL') or default_api).rstrip('/')}/repos/{self.slug}{path}"
        form = ".full" if path.startswith("/issues") else ""  # It adds each body as HTML.
        headers = {"Accept": f"application/vnd.github{form}+json", "X-GitHub-Api-Version": "2022-11-28"}
        if secret := token():
            headers["Authorization"] = f"Bearer {secret}"
        method = "GET" if body is None else "POST"
        try:
            response = httpx.request(method, url, json=body, headers=headers, timeout=30, follow_redirects=True)
            answer = response.json()
        except (httpx.RequestError, ValueError) as error:
            raise InputError(f"GitHub did not answer at {url} ({type(error).__name__}). Check the network.") from None
        if response.is_success:
            return answer
        details = [problem.get("message", "") for problem in answer.get("errors", []) if isinstance(problem, dict)]
        said = " ".join([answer.get("message", ""), *details]).strip()
        raise InputError(
            f"GitHub answered {response.status_code} ({said}) for {self.slug}{path.partition('?')[0]}. "
            "Check that it exists, and that GITHUB_TOKEN holds a token with access to it."
        )
