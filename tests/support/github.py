"""A GitHub on loopback: real git over HTTP, and the routes of the API that pull requests need.

Given the `Published` schemas, it fills each reply up to its schema, and checks the requests and the replies.
"""

import base64
import json
import os
import re
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest

from support.github_schemas import Published, install
from support.repos import commit, git
from support.servers import Http, Request

TOKEN = "ghs_token_of_the_tests"
SLUG, FORK = "acme/calc", "stranger/calc"
_PASSED_TO_GIT = ("git-protocol", "content-encoding")


@pytest.fixture(params=["plain", pytest.param("published", marks=pytest.mark.full)])
def hub(request, repo, tmp_path, tmp_path_factory, monkeypatch):
    """A GitHub that holds `repo`, for a user whose git has the token. The slow variant checks it by the schemas."""
    published = (
        Published(*install(tmp_path_factory.getbasetemp() / "schemas")) if request.param == "published" else None
    )
    (tmp_path / "gitconfig").write_text(f'[credential]\nhelper = "!echo username=me; echo password={TOKEN}; :"\n')
    with GitHub(tmp_path / "github", repo, published) as hub:
        for name, value in (hub.variables | {"GIT_CONFIG_GLOBAL": str(tmp_path / "gitconfig")}).items():
            monkeypatch.setenv(name, value)
        yield hub


def said(body, author="maintainer", association="MEMBER", **fields):
    """A review, or a comment in a thread."""
    post = {"body": body, "bodyHTML": "", "state": "SUBMITTED", "isMinimized": False, "authorAssociation": association}
    return post | {"author": author and {"login": author}} | fields


class GitHub:
    """Serves `repo` as acme/calc, with at most one pull request, which has the number 8."""

    def __init__(self, folder, repo, published=None):
        self.folder, self.published = folder, published
        self.requests, self.failures, self.overrides = [], [], {}
        self.pushable = {SLUG}
        self.pull, self.comments, self.threads, self.reviews = None, [], [], []
        self.check_runs, self.statuses, self.logs = [], [], {}
        self.permissions = {"maintainer": "write"}
        git(repo, "clone", "--quiet", "--bare", ".", self.bare())
        self._servers = [self._serve(), self._serve()]
        self.root, self._storage = (f"http://127.0.0.1:{server.server_port}" for server in self._servers)
        self.url = f"{self.root}/{SLUG}/pull/8"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for server in self._servers:
            server.shutdown()
            server.server_close()
        assert not self.failures, self.failures
        if self.published:
            self.published.check_queries()

    @property
    def variables(self):
        return {"GITHUB_SERVER_URL": self.root, "GITHUB_API_URL": f"{self.root}/api/v3", "GITHUB_TOKEN": TOKEN}

    def bare(self, slug=SLUG):
        return self.folder / f"{slug}.git"

    def open_pull(self, work, files, *, slug=SLUG, branch="feature", title="Fix add", body="It subtracted."):
        """Commit `files` on a new branch of the checkout `work`, and open the pull request from it."""
        if not self.bare(slug).exists():
            git(self.bare(), "clone", "--quiet", "--bare", ".", self.bare(slug))
        git(work, "checkout", "--quiet", "-b", branch)
        self.pull = {"slug": slug, "branch": branch, "title": title, "body": body, "state": "open", "merged": False}
        self.push(work, files)

    def push(self, work, files):
        commit(work, "More", files)
        git(work, "push", "--quiet", "--force", self.bare(self.pull["slug"]), f"HEAD:refs/heads/{self.pull['branch']}")

    @property
    def head(self):
        """As on GitHub, the base repository has a pull request's commits, and keeps them if the branch goes."""
        source, branch = self.bare(self.pull["slug"]), f"refs/heads/{self.pull['branch']}"
        if git(source, "for-each-ref", branch):
            git(source, "push", "--quiet", "--force", self.bare(), f"{branch}:refs/pull/8/head")
        return git(self.bare(), "rev-parse", "refs/pull/8/head").strip()

    def show(self, path):
        return git(self.bare(), "show", f"{self.head}:{path}")

    def thread(self, *comments, path="calc.py", line=2, hunk="@@ -1,2 +1,2 @@\n def add(a, b):", **fields):
        number = 4_000_000_000 + 1000 * len(self.threads)  # Past what GraphQL's `databaseId` can hold.
        nodes = [
            {"fullDatabaseId": str(number + index), "url": f"{self.url}#discussion_r{number + index}", "diffHunk": hunk}
            | (said(comment) if isinstance(comment, str) else comment)
            for index, comment in enumerate(comments)
        ]
        thread = {"id": f"T{len(self.threads)}", "isResolved": False, "isOutdated": line is None, "path": path}
        thread |= {
            "diffSide": "RIGHT",
            "line": line,
            "startLine": None,
            "originalLine": line,
            "originalStartLine": None,
        }
        self.threads.append(thread | fields | {"comments": nodes})
        return number

    def check_run(self, name, log=None, conclusion="failure", summary=None):
        """A job of GitHub Actions if it has a `log`, which is a list of chunks or an `Http`."""
        number = len(self.check_runs) + 1
        run = {"id": number, "name": name, "status": "completed", "conclusion": conclusion}
        output = {"title": None, "summary": summary, "text": None}
        self.check_runs.append(run | {"output": output, "app": {"slug": "github-actions" if log else "other-ci"}})
        self.logs[number] = log

    def posted(self, ending):
        return [r.body["body"] for r in self.requests if r.method == "POST" and r.path.endswith(ending)]

    def _api(self, request):
        url = urlsplit(request.path)
        path, query = url.path.removeprefix("/api/v3"), dict(parse_qsl(url.query))
        route = path.removeprefix(f"/repos/{SLUG}")
        reply = self.overrides.get(route) or self._route(route, query, request.body)
        reply = reply if isinstance(reply, Http) else Http(201 if request.body else 200, reply)
        if self.published and route not in self.overrides:
            reply.body = self.published.checked(request.method, path, query, request.body, reply)
        return reply

    def _route(self, route, query, body):
        def page(items):
            size = int(query["per_page"])
            return items[(int(query["page"]) - 1) * size :][:size]

        def comment(number, author, text):
            return {"html_url": f"{self.url}#issuecomment-{number}", "user": {"login": author}, "body": text}

        if route == "":
            return {"default_branch": "main"}
        if route == "/pulls":
            self.pull = {"slug": SLUG, "branch": body["head"], "state": "open", "merged": False} | body
        if route in ("/pulls", "/pulls/8"):
            head = {"ref": self.pull["branch"], "sha": self.head, "repo": self._repository(self.pull["slug"])}
            fields = {name: self.pull[name] for name in ("state", "merged")}
            return fields | {"html_url": self.url, "head": head, "base": {"ref": "main", "repo": self._repository()}}
        if route == "/issues/8":
            fields = {name: self.pull[name] for name in ("title", "body")}
            return fields | {"html_url": self.url, "pull_request": {"html_url": self.url}}
        if route == "/issues/8/comments" and body:
            self.comments.append(("github-actions[bot]", body["body"]))
            return comment(len(self.comments), *self.comments[-1])
        if route == "/issues/8/comments":
            return page([comment(number, *each) for number, each in enumerate(self.comments, 1)])
        if found := re.fullmatch(r"/pulls/8/comments/(\d+)/replies", route):
            (nodes,) = (each["comments"] for each in self.threads if each["comments"][0]["fullDatabaseId"] == found[1])
            nodes.append(nodes[0] | said(body["body"], "github-actions"))
            return {"body": body["body"]}
        if found := re.fullmatch(r"/commits/\w+/(check-runs|status)", route):
            name, items = ("statuses", self.statuses) if found[1] == "status" else ("check_runs", self.check_runs)
            return {"total_count": len(items), name: page(items)}
        if found := re.fullmatch(r"/actions/jobs/(\d+)/logs", route):
            log = self.logs[int(found[1])]
            return log if isinstance(log, Http) else Http(302, "", {"Location": f"{self._storage}/log/{found[1]}"})
        if found := re.fullmatch(r"/collaborators/(.+)/permission", route):
            return {"permission": self.permissions.get(found[1], "read")}
        return Http(404, {"message": "Not Found"})

    def _repository(self, slug=SLUG):
        return {"full_name": slug, "clone_url": f"{self.root}/{slug}.git", "ssh_url": f"git@127.0.0.1:{slug}.git"}

    def _graphql(self, query, variables):
        def page(name, items, after=None):
            start = int(after or 0)
            end = start + int(re.search(rf"{name}\(first: (\d+)", query)[1])
            return {"pageInfo": {"hasNextPage": end < len(items), "endCursor": str(end)}, "nodes": items[start:end]}

        if "id" in variables:
            comments = self.threads[int(variables["id"][1:])]["comments"]
            data = {"node": {"comments": page("comments", comments, variables["after"])}}
        elif "reviewThreads" in query:
            threads = [thread | {"comments": page("comments", thread["comments"])} for thread in self.threads]
            data = {
                "repository": {"pullRequest": {"reviewThreads": page("reviewThreads", threads, variables["after"])}}
            }
        else:
            data = {"repository": {"pullRequest": {"reviews": page("reviews", self.reviews, variables["after"])}}}
        if self.published:
            self.published.queries.append({"query": query, "variables": variables, "data": data})
        return self.overrides.get("graphql") or Http(200, {"data": data})

    def _git(self, request, data):
        url = urlsplit(request.path)
        slug, rest = re.fullmatch(r"/([^/]+/[^/]+?)(?:\.git)?(/.*)", url.path).groups()
        if "receive-pack" in request.path:
            given = base64.b64decode(request.headers.get("authorization", "").removeprefix("Basic "))
            if not given.endswith(TOKEN.encode()):
                return Http(401, "", {"WWW-Authenticate": 'Basic realm="GitHub"'})
            if slug not in self.pushable:
                return Http(403, f"Permission to {slug}.git denied.", {"Content-Type": "text/plain"})
        env = {"GIT_PROJECT_ROOT": str(self.folder), "GIT_HTTP_EXPORT_ALL": "1", "REMOTE_USER": "tester"}
        env |= {"PATH_INFO": f"/{slug}.git{rest}", "QUERY_STRING": url.query, "REQUEST_METHOD": request.method}
        env |= {"CONTENT_TYPE": request.headers.get("content-type", ""), "PATH": os.environ["PATH"]}
        env |= {f"HTTP_{n.upper().replace('-', '_')}": request.headers.get(n, "") for n in _PASSED_TO_GIT}
        output = subprocess.run(["git", "http-backend"], input=data, env=env, capture_output=True).stdout
        head, _, body = output.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        return Http(int(headers.pop("Status", "200")[:3]), [body], headers)

    def _answer(self, request, data):
        if request.path.startswith("/log/"):
            assert "authorization" not in request.headers, "The token went to the server of the logs."
            return Http(200, self.logs[int(request.path.removeprefix("/log/"))])
        if not request.path.startswith("/api/"):
            return self._git(request, data)
        request.body = json.loads(data) if data else None
        self.requests.append(request)
        assert request.headers["authorization"] == f"Bearer {TOKEN}"
        return self._graphql(**request.body) if request.path == "/api/graphql" else self._api(request)

    def _serve(self):
        hub = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                headers = {name.lower(): value for name, value in self.headers.items()}
                data = self.rfile.read(int(headers.get("content-length", 0)))
                try:
                    reply = hub._answer(Request(self.path, headers, None, self.command), data)
                except Exception as error:  # Else it would pass for a failure of the network.
                    hub.failures.append(f"{self.path}: {error!r:.2000}")
                    reply = Http(400, {"message": "The test's server failed."})
                is_raw = isinstance(reply.body, list) and reply.body and isinstance(reply.body[0], bytes)
                text = reply.body if isinstance(reply.body, str) or is_raw else json.dumps(reply.body)
                chunks = reply.body if is_raw else [text.encode()]
                self.send_response(reply.status)
                for name, value in {"Content-Length": sum(map(len, chunks)), **reply.headers}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.writelines(chunks)

            do_GET = do_POST

            def log_message(self, *_):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return server
