"""Charts drawn by matplotlib, and pages drawn by a real Chromium."""

import json
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from PIL import Image

from ctxagent.common.home import home
from ctxagent.evals.probe.pair_file import read_pairs
from ctxagent.store import InputError
from ctxagent.training.pairs.audit import audit_pairs
from ctxagent.training.pairs.images.difference import exact_region
from ctxagent.training.pairs.images.pages import KINDS
from ctxagent.training.pairs.images.render import CHARTS, RenderSettings, render
from support.command import CTXAGENT, ctxagent, wait_until
from support.pictures import pictures_in, scene
from support.servers import JsonServer, ModelServer

needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")


def drawn(scratch, **drawing):
    return render(RenderSettings(**drawing), scratch, lambda *_: None)


def test_each_chart_gives_a_mirrored_couple_that_differs_in_its_region_alone(tmp_path):
    couples = drawn(tmp_path, count=14).made
    assert [first.kind for first, _ in couples] == list(CHARTS)
    for first, second in couples:
        assert (first.supporting, first.query, first.split) == (second.near_miss, second.query, second.split)
        assert first.answer != second.answer and first.position != second.position
        right, wrong = (Image.open(path).convert("RGB") for path in (first.supporting, first.near_miss))
        assert exact_region(right, wrong)
        wrong.paste(right.crop(first.region), first.region)
        assert not exact_region(right, wrong)
    audit = audit_pairs(pair for couple in couples for pair in couple)
    assert audit.passed and {each.accuracy for each in audit.predictors} == {0.5}


def test_a_seed_gives_the_same_pairs_whichever_split_is_asked_for(tmp_path):
    def ids(**drawing):
        return [(first.id, first.split) for first, _ in drawn(tmp_path, kinds=["large-number"], **drawing).made]

    last = ids(count=8)[-1]
    assert last in ids(count=8, split=last[1]) and last not in ids(count=8, seed=1)


def test_the_audit_knows_an_image_by_its_bytes_and_finds_a_shortcut(tmp_path):
    (first, second), *_ = drawn(tmp_path, kinds=["large-number"], count=2).made
    moved = second.with_paths(lambda path: shutil.copy(path, f"{path}.copy.png"))
    blank = {name: type(first.supporting_from)() for name in ("supporting_from", "near_miss_from")}
    other_split = moved.model_copy(update={"split": "dev" if first.split == "train" else "train", **blank})
    assert len(audit_pairs([first, other_split]).in_several_splits) == 2
    assert "file size" in [each.name for each in audit_pairs([first]).predictors if each.fails]


def test_verified_and_reviewed_pairs_move_with_their_folder(tmp_path):
    def verdict(body):
        content = body["messages"][0]["content"]
        assert [picture.size for picture in pictures_in(content)] == [(512, 512)] * 2
        label = {"number": "valid", "title": "uncertain", "value": "invalid"}
        return f"So. VERDICT: {next(label[word] for word in label if word in content[0]['text'])}"

    with ModelServer([verdict] * 6) as server:
        arguments = "--count", 6, "--probe", "--base-url", server.url, "--out", tmp_path / "a/pairs.jsonl", "--json"
        result = json.loads(ctxagent("pairs", "render", *arguments).stdout)
    assert (result["pairs"], result["uncertain"], result["evaluation"], result["splits"]) == (2, 2, 2, {"test": 2})
    file = shutil.move(tmp_path / "a", tmp_path / "b") / "pairs.jsonl"
    assert "couple.png" in ctxagent("pairs", "review", file, stdin="a\n").stderr
    assert {Path(pair.supporting) for pair in read_pairs(str(file))} == set((tmp_path / "b/pairs.images").iterdir())
    assert "Drew 2 couples" in ctxagent("pairs", "sheet", file, "--out", tmp_path / "sheet.png").stdout


@pytest.mark.parametrize(
    ("drawing", "said"),
    [
        ({"kinds": ["radar"]}, "no kind `radar`"),
        ({"pages": [Path("missing.html")]}, "no HTML file"),
        ({"pages": [Path(__file__)], "kinds": ["pie"]}, "use no page"),
        ({"kinds": ["pages"], "chromium": "/missing/chromium"}, "need Chromium"),
    ],
)
def test_bad_input_is_explained(tmp_path, drawing, said):
    with pytest.raises(InputError, match=said):
        drawn(tmp_path, **drawing)


@pytest.mark.full
@needs_chromium
def test_a_page_gets_its_own_files_and_nothing_else(tmp_path):
    (site := tmp_path / "site").mkdir()
    scene("red", "red").save(tmp_path / "outside.png")
    (site / "link.png").symlink_to(tmp_path / "outside.png")
    (site / "own.css").write_text("body { background: #00f } td { background: white }")
    with JsonServer(lambda _: {}) as server:
        (site / "a page.html").write_text(
            f"""<link rel=stylesheet href=own.css><link rel=stylesheet href={server.root}/a.css>
            <link rel=prefetch href={server.root}/b><meta http-equiv=refresh content="0;{server.root}/c">
            <script>document.write("<dl><dt>Script<dd>1</dl>")</script>
            <table><tr><th>Name<th>Price<tr><td>Tea<td>€4<tr hidden><td>Hidden<td>€5</table>
            <label>Key <input type=password value=123></label>
            <img src=link.png><img src=..%2Foutside.png><img src="file://{tmp_path}/outside.png">
            <iframe src={server.root}/d></iframe><dl style="margin-top: 2000px"><dt>Below<dd>7</dl>"""
        )
        (first, second), (below, _) = drawn(tmp_path / "scratch", pages=[site]).made
    assert not server.requests
    assert (below.query, below.answer) == ('What value is shown for "Below"?', "7")
    assert (first.query, first.answer) == ('In the table, what is under "Price" in the row "Tea"?', "€4")
    assert second.answer[0] == "€" and second.answer != "€4"
    colours = {colour for _, colour in Image.open(first.supporting).convert("RGB").getcolors(1 << 20)}
    assert (0, 0, 255) in colours and (255, 0, 0) not in colours
    assert first.region[2] - first.region[0] < 20


@pytest.mark.full
@needs_chromium
def test_made_up_pages_give_each_kind_and_stop_at_a_signal(tmp_path):
    assert [first.kind for first, _ in drawn(tmp_path, kinds=["pages"], count=8).made] == list(KINDS)
    command = [CTXAGENT, "pairs", "render", "--kind", "pages", "--out", str(tmp_path / "pairs.jsonl"), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        wait_until(lambda: any(home().glob("images-*/*.png")))
        process.send_signal(signal.SIGINT)
        said, warned = process.communicate()
    assert process.returncode == 130 and "as it was" in json.loads(said)["error"]
    assert b"Traceback" not in warned and b"never retrieved" not in warned, warned
    assert not any(home().glob("images-*"))
