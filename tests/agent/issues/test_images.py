"""Images on their way to the model, and as evidence."""

import asyncio
import base64
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from PIL import Image

from ctxagent.agent import Notice, resume, solve
from ctxagent.agent.delivery.pull_request import pull_request_body
from ctxagent.agent.issues import image_links
from ctxagent.agent.issues.image_links import ImageHost
from ctxagent.common.redaction.redactor import Redactor
from ctxagent.store import InputError, load_config, read_trajectory
from ctxagent.store.images import picture_of
from support.actions import CHECK, ISSUE, bash, fix, submit, view
from support.command import ctxagent
from support.repos import write_files
from support.servers import JsonServer, ModelServer, failure
from support.tasks import FILES, evaluate, task

RED, BLUE = (255, 0, 0), (0, 0, 255)


def png(size=(40, 30), mark=None):
    picture, buffer = Image.new("RGB", size, BLUE), io.BytesIO()
    if mark:
        picture.paste(RED, mark)
    picture.save(buffer, "png")
    return buffer.getvalue()


def region(source, *box, **more):
    return [{"source": source, "region": list(box), **more}]


def sizes_sent(request):
    parts = [
        part for message in request["messages"] if isinstance(message["content"], list) for part in message["content"]
    ]
    urls = [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]
    return [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).size for url in urls]


@pytest.fixture
def solved(repo, tmp_path):
    """Solves with the images `attached`. The requests and the notices are left on the function."""

    def solved(*script, attached=(), issue=ISSUE, **agent):
        paths = [write_files(tmp_path, {f"{n}.png": data}) / f"{n}.png" for n, data in enumerate(attached, 1)]
        events = []
        with ModelServer(script) as server:
            config = load_config(overrides={"model": {"base_url": server.url}, "agent": agent})
            result = solve(repo, issue, attach=paths, config=config, out=tmp_path / "out", on_event=events.append)
        solved.requests = server.completions
        solved.notices = "\n".join(event.text for event in events if isinstance(event, Notice))
        return result

    return solved


def test_a_region_of_a_scaled_attachment_is_checked_cropped_and_placed_in_the_file(solved, tmp_path):
    wrong = [region("issue.3", 0, 0, 9, 9), region("issue", 0, 0, 41, 30), region("issue.2", 0, 0, 1600, 100)]
    wrong.append(region("issue.2", 0, 0, 9, 9, quote="what the screenshot says"))
    script = [view(), *map(fix, wrong), fix(region("issue.2", 510, 60, 990, 140)), bash(CHECK), submit("o7")]
    result = solved(*script, attached=[png(), png((3136, 400), (1000, 100, 2000, 300))])
    assert sizes_sent(solved.requests[0]) == [(40, 30), (1568, 200)] and str(tmp_path) not in str(solved.requests)
    assert (result.status, result.refusals) == ("proven", ["unknown_source", *["quote_not_found"] * 3])
    [cited] = read_trajectory(result.out).steps[5].replies[0].citations
    assert picture_of(cited.crop).getcolors() == [(480 * 80, RED)]
    assert "region [1020, 120, 1980, 280]" in pull_request_body(result, None, Redactor())
    assert cited.crop.base64 not in json.dumps(result.to_json())


def test_a_resumed_run_has_its_images_without_their_files(solved, tmp_path):
    out = solved(view(), attached=[png()], max_steps=1).out
    (tmp_path / "1.png").unlink()
    with ModelServer([fix(region("issue", 0, 0, 9, 9))]) as server:
        result = resume(out, config=load_config(overrides={"model": {"base_url": server.url}}))
    assert sizes_sent(server.completions[0]) == [(40, 30)] and b"a + b" in result.patch


def test_a_model_without_vision_and_its_user_are_told_and_it_cannot_cite_what_it_never_saw(solved, repo):
    write_files(repo, {"plot.png": png()})
    script = [failure(400, "scripted is not a multimodal model"), view(), fix(region("issue", 0, 0, 9, 9))]
    result = solved(*script, view("plot.png"), attached=[png()], max_steps=3)
    assert "The image of issue was left out" in solved.requests[1]["messages"][1]["content"]
    assert (result.refusals, result.images_left_out) == (["quote_not_found"], ["1.png", "plot.png"])
    assert "left out" in solved.notices


def test_a_drawn_plot_can_be_cited_but_not_a_damaged_or_since_replaced_image(solved, repo):
    write_files(repo, {"logo.png": png(), "cut.png": png()[:-30]})
    draw = bash(f"echo {base64.b64encode(png(mark=(0, 0, 9, 9))).decode()} | base64 -d > /tmp/plot.png")
    script = [view(), draw, view("/tmp/plot.png"), view("logo.png"), view("cut.png")]
    script += [bash("cp /tmp/plot.png logo.png", region("o4", 0, 0, 9, 9)), fix(region("o4", 0, 0, 9, 9))]
    result = solved(*script, fix(region("o3", 0, 0, 9, 9)), max_steps=8)
    replies = [step.replies[0] for step in read_trajectory(result.out).steps]
    assert "cut.png is a damaged" in replies[4].text and result.refusals == ["stale"]
    assert picture_of(replies[7].citations[0].crop).getcolors() == [(81, RED)]


@pytest.mark.parametrize(("data", "said"), [(png()[:-30], "is a damaged"), (None, "No such file")], ids=["cut", "gone"])
def test_a_bad_attachment_is_refused_by_name_before_the_model_is_asked(repo, tmp_path, data, said):
    write_files(tmp_path, {"shot.png": data} if data else {})
    with ModelServer([]) as server:
        done = ctxagent("solve", repo, ISSUE, "--attach", tmp_path / "shot.png", "--base-url", server.url, "--json")
    error = json.loads(done.stdout)["error"]
    assert (done.returncode, server.requests) == (2, []) and "shot.png" in error and said in error


@pytest.fixture
def outside():
    with JsonServer(lambda request: {}) as server:
        yield server


@pytest.fixture
def host(outside, monkeypatch):
    """A GitHub Enterprise on loopback. `asked` maps each path to the token that came with it."""
    over = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.partition("?")[0]
            server.asked[path] = self.headers.get("Authorization")
            target = {"/user-attachments/assets/a-1": "/signed?key=s3cret", "/away": outside.root, "/loop": "/loop"}
            self.send_response(302 if path in target else 404 if path == "/gone" else 200)
            self.send_header("Location", target.get(path, ""))
            self.end_headers()
            if path.startswith("/api"):
                self.wfile.write(json.dumps(server.comments if path.endswith("comments") else server.issue).encode())
            elif path in ("/slow", "/endless"):
                while not over.wait(0.01):
                    self.wfile.write(bytes(1 if path == "/slow" else 1 << 20))
            else:
                self.wfile.write(b"<svg/>" if path == "/badge" else png((len(path), 9)))

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.asked, server.comments, server.root = {}, [], f"http://127.0.0.1:{server.server_port}"
    server.handle_error = lambda *_: None
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    for name, value in {"SERVER_URL": server.root, "API_URL": f"{server.root}/api", "TOKEN": "ghp_token"}.items():
        monkeypatch.setenv(f"GITHUB_{name}", value)
    yield server
    over.set()
    server.shutdown()
    server.server_close()


def test_an_issues_images_come_from_its_host_alone_and_the_token_goes_only_to_uploads(solved, host, outside):
    url = f"{host.root}/acme/calc/issues/7"
    links = [
        "/user-attachments/assets/a-1",
        "/other/private/raw/x.png",
        "/away",
        "/loop",
        "/gone",
        "/badge",
        "/endless",
    ]
    body = "".join(f"![shot]({host.root}{link})\n" for link in links) + f'<img src="{outside.root}/x.png">\n\n'
    host.issue = {"title": ISSUE, "body": body + f"`![code]({host.root}/quoted)`", "html_url": url}
    host.comments = [
        {"body": f"![x]({host.root}/unsigned)", "body_html": f'<img src="{host.root}/s?jwt=s3cret&amp;a">'}
    ]
    result = solved(submit(), issue=url, attached=[png()])
    assert sizes_sent(solved.requests[0]) == [(40, 30), (7, 9), (24, 9), (2, 9)] and not outside.requests
    with_token = [path for path, token in host.asked.items() if token and not path.startswith("/api")]
    assert with_token == ["/user-attachments/assets/a-1"] and not {"/quoted", "/unsigned"} & set(host.asked)
    for reason in ("leads outside", "is outside", "redirects more than", "answered 404", "not a PNG", "over 20 MB"):
        assert reason in solved.notices
    assert len(result.images_left_out) == 6 and "could not be loaded" in str(solved.requests[0])
    assert "s3cret" not in (result.out / "trajectory.jsonl").read_text()


def test_an_answer_that_trickles_is_given_up(host, monkeypatch):
    monkeypatch.setattr(image_links, "SECONDS_FOR_AN_IMAGE", 0.3)
    with pytest.raises(InputError, match="slow was not fetched: it took over"):
        asyncio.run(ImageHost(host.root).fetch("/slow"))


@pytest.mark.parametrize(
    ("url", "owned", "with_token"),
    [
        ("https://github.com/user-attachments/assets/1-a", True, True),
        ("https://github.com:443/Acme/calc/assets/1/2-a", True, True),
        ("https://github.com/acme/other/assets/1/2-a", True, False),
        ("https://github.com/user-attachments/assets/%2e%2e/%2e%2e/acme/other", True, False),
        ("https://private-user-images.githubusercontent.com/user-attachments/assets/1", True, False),
        ("https://github-production-user-asset-6210df.s3.amazonaws.com/1", True, False),
        ("https://other.s3.amazonaws.com/1", False, False),
        ("https://github.com.example/1", False, False),
        ("https://notgithubusercontent.com/1", False, False),
        ("https://github.com@host.example/1", False, False),
        ("https://github.com:8443/1", False, False),
        ("http://github.com/1", False, False),
        ("file:///shot.png", False, False),
    ],
)
def test_which_addresses_are_githubs(url, owned, with_token):
    github, url = ImageHost(slug="acme/calc", token="ghp_token"), httpx.URL(url)
    assert (github.owns(url), "Authorization" in github.headers_for(url)) == (owned, with_token)


@pytest.mark.full
def test_a_multimodal_record_shows_the_issues_images_and_gives_the_tests_theirs(tmp_path, outside):
    write_files(tmp_path, {"assets/shot.png": png(), "assets/expected.png": png((5, 5))})
    assets = {
        "problem_statement": ["assets/shot.png", f"{outside.root}/x.png"],
        "patch": [],
        "test_patch": [{"path": "cases/expected.png", "url": "assets/expected.png"}],
    }
    row = task(write_files(tmp_path / "repo", FILES), image_assets=json.dumps(assets))
    row["test_cmd"] = f"test -s cases/expected.png && {row['test_cmd']}"
    row["test_patch"] += (
        "diff --git a/cases/expected.png b/cases/expected.png\nnew file mode 100644\nindex 0000000..1111111\n"
        "Binary files /dev/null and b/cases/expected.png differ\n"
    )
    with ModelServer([view(), fix(region("issue", 0, 0, 9, 9)), bash("ls cases")]) as server:
        summary = evaluate(tmp_path, [row], "--base-url", server.url)
    assert summary["resolved_ids"] == summary["agent"]["lacked_images_ids"] == ["calc-1"]
    assert sizes_sent(server.completions[0]) == [(40, 30)] and not outside.requests
    assert "No such file" in server.completions[3]["messages"][-1]["content"]
