"""Every kind of run that `solve` writes comes again."""

from pathlib import Path

import pytest

from ctxagent.agent import resume, solve
from ctxagent.store import load_config
from ctxagent.store.images import crop, to_record
from support.actions import BUG, CALC, FROM_ISSUE, ISSUE, bash, cite, edit, fix, submit, view, write
from support.best_of import WEAK, attempt, by_attempt
from support.pictures import encoded, scene
from support.repos import git, make_repo, write_files
from support.servers import ModelServer, failure

FIX = [view(), fix(), bash(WEAK), submit("o3")]
TOKEN = "ghp_" + "a1B2c3D4e" * 4
PASSWORD = "Zq8" + "vLm2Xw9Tk4"
NETRC = f"machine example.test login me password {TOKEN}\n"


def kinds(result):
    return {(remark.kind, remark.where) for remark in result.remarks}


def test_refusals_slips_scratch_and_advice(run, check):
    script = [
        fix([]),
        [view(), ("grep", {}), ("bash", "{")],
        "I only think.",
        write("/tmp/repro.py", "from calc import add\nassert add(2, 3) == 5"),
        bash("sed -i 's/a - b/a + b/' calc.py", cite("o2", "return a * b")),
        bash("sed -i 's/a - b/a + b/' calc.py", cite("o2", "return a - b") + FROM_ISSUE),
        bash("python -S /tmp/repro.py"),
        *[bash("rm -f /tmp/repro.py")] * 4,
        submit("o1"),
        submit("o8"),
    ]
    solved = run(*script)
    assert "You are repeating yourself" in solved.replies["o12"].text
    result = check(solved.result.out)
    assert (result.status, result.exit_code, result.remarks, result.calls) == ("verified", 0, [], 14)
    assert result.citations.model_dump() == {"total": 2, "reproduced": 1, "on_trust": 1}
    assert result.proof.before.exit_code == 1 and result.evidence == solved.result.evidence


def test_a_short_title_with_its_timing_may_be_quoted(run, check):
    def citing_the_last_line(request):
        return fix(cite("o2", request["messages"][-1]["content"].split("\n")[-1]))

    title = "import calc, time; print('✗ add' if calc.add(2, 3) != 5 else '✓ add', f'{time.time_ns()}ms')"
    solved = run(view(), bash(f'python -S -c "{title}"'), citing_the_last_line, bash(WEAK), submit("o4"))
    assert check(solved.result.out).status == "verified"


def test_what_varies_is_named_and_a_quote_may_hold_it(run, check):
    def citing_the_last_line(request):
        return fix(cite("o2", request["messages"][-1]["content"].split("\n")[-1]))

    noisy = "import calc, time; print(f'took {time.time():.6f}s'); print(calc.add, 'gives', calc.add(2, 3))"
    solved = run(view(), bash(f'ls -l; python -S -c "{noisy}"'), citing_the_last_line, bash(WEAK), submit("o4"))
    result = check(solved.result.out)
    assert (result.status, kinds(result)) == ("verified", {("varies", "o2"), ("varies", "o3")})
    output, quote = result.remarks
    assert "timings" in output.message and "addresses" in quote.message and quote.recorded != quote.replayed


@pytest.mark.parametrize("is_cited", [False, True])
def test_a_random_output_stays_unconfirmed(run, check, is_cited):
    def fixing(request):
        return fix(cite("o2", request["messages"][-1]["content"].split("\n")[-1]) if is_cited else BUG)

    out = run(view(), bash("cat /proc/sys/kernel/random/uuid"), fixing, bash(WEAK), submit("o4")).result.out
    result = check(out, cited_only=True)
    assert (result.status, result.citations.reproduced) == (("unconfirmed", 0) if is_cited else ("verified", 1))
    assert ("differs", "o2") in kinds(result) and result.proof.proven


def test_a_small_window_with_its_cuts_and_folds(run, check, tmp_path):
    files = {"calc.py": CALC + "".join(f"# remark {number}\n" for number in range(400))}
    repo = make_repo(tmp_path / "long", files | {f"data/file-{number:040}": "" for number in range(40)})
    too_long = failure(400, "This model's maximum context length is 2048 tokens.")
    script = [view(), bash("seq 5000"), view("data"), too_long, fix(), view("calc.py", 1, 3)]
    script += [fix(cite("o5", "return a - b")), bash(f"seq 2000; {WEAK}"), submit("o7")]
    solved = run(*script, repo=repo, model={"window": 2048})
    texts = [solved.replies[name].text for name in ("o1", "o2", "o3", "o4")]
    assert all(map(str.__contains__, texts, ("go on with", "left out", "cut short", "folded away")))
    result = check(solved.result.out)
    assert (result.status, result.remarks) == ("verified", [])


def test_a_resumed_run_lost_its_build_output(run, check):
    out = run(view(), bash("touch x.log notes"), fix(), agent={"max_steps": 3}).result.out
    with ModelServer([bash("ls"), bash(WEAK), submit("o5")]) as model:
        resume(out, config=load_config(overrides={"model": {"base_url": model.url}}))
    assert (check(out).status, check(out).remarks) == ("verified", [])


def test_each_try_is_a_run(run, check):
    out = run(view(), submit(), *FIX, agent={"tries": 2}).result.out
    assert "This is try 2" in (last := check(out)).notes[0] and last.status == "verified"
    assert (check(out / "earlier-1").status, check(out / "earlier-1").exit_code) == ("unsupported", 1)


def test_the_winner_of_several_attempts(check, forged, repo, tmp_path):
    with ModelServer(by_attempt(attempt("a * b"), attempt("a + b"))) as model:
        settings = {"model": {"base_url": model.url, "seed": 0}, "agent": {"best_of": 2}, "judge": {"name": "none"}}
        out = solve(repo, ISSUE, config=load_config(overrides=settings), out=tmp_path / "out").out
    assert (result := check(out)).status == "verified" and "winner of 2" in result.notes[0]
    swapped = forged(out)
    (swapped / "patch.diff").write_bytes((out / "attempt-1/patch.diff").read_bytes())
    assert "not that of attempt 2" in check(swapped).remarks[0].message


@pytest.mark.parametrize(("mode", "where"), [("warn", "o2"), ("off", "gate")])
def test_a_true_record_of_an_ungated_change_is_not_enough(run, check, mode, where):
    result = check(run(view(), fix([]), bash(WEAK), submit("o3"), agent={"evidence": mode}).result.out)
    assert (result.status, kinds(result), result.proof.proven) == ("unsupported", {("unsupported", where)}, True)


def test_what_was_redacted_is_redacted_again(run, check, repo):
    secret = "ghp_" + "a1" * 18
    write_files(repo, {"settings.py": f"TOKEN = '{secret}'\n"})
    script = [view(), fix(), view("settings.py"), bash(WEAK), submit("o4")]
    result = check(run(*script, agent={"redact": True}).result.out)
    assert (result.status, result.remarks) == ("verified", []) and secret not in result.model_dump_json()


@pytest.mark.full
def test_a_move_and_a_file_that_is_too_large(run, check, forged, repo):
    write_files(repo, {"assets/logo.bin": bytes(2 << 20)})
    moving = [bash("mv assets static", FROM_ISSUE), bash("mkdir data; seq 300000 > data/rows.txt", FROM_ISSUE)]
    solved = run(view(), fix(), *moving, bash(WEAK), submit("o5"))
    assert [file.code for file in solved.result.left_out] == ["too_large"] and "rename to" in solved.patch
    assert (result := check(solved.result.out)).status == "verified" and not result.remarks
    for change in (
        ('"too_large"', '"binary"'),
        ('data/rows.txt"', 'data/other.txt"'),
        ('"copy_of":"assets', '"copy_of":"x'),
    ):
        assert check(forged(solved.result.out, change)).status != "verified"


@pytest.mark.parametrize("let_in", [[], [".netrc"]])
def test_credentials_in_the_tree_and_in_the_issue(run, check, repo, monkeypatch, let_in):
    write_files(repo, {".netrc": NETRC, "settings.txt": f"deploy with {PASSWORD}\n"})
    issue = f"{ISSUE} My token is {TOKEN}, and the password {PASSWORD}"
    monkeypatch.setenv("DEPLOY_PASSWORD", PASSWORD)
    script = [view(), fix(), bash("cat .netrc settings.txt"), view("settings.txt"), bash(WEAK), submit("o5")]
    out = run(*script, issue=issue, sandbox={"let_in": let_in}).result.out
    monkeypatch.delenv("DEPLOY_PASSWORD")  # The reviewer does not know it.
    monkeypatch.setenv("CTXAGENT_HOME", str(repo.parent / "another-machine"))
    result = check(out, repo=repo, issue=issue)
    assert (result.status, result.remarks) == ("verified", []) and TOKEN not in result.model_dump_json()


def test_a_run_in_format_1(check, forged, tmp_path, monkeypatch):
    """An earlier release wrote it. It read `.netrc`, cited a token in the issue, moved a file and left two out."""
    for name in ("GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"):
        monkeypatch.setenv(name, "2025-01-01T00:00:00Z")
    rows = "".join("a\nb\n\n" if number % 7 else f"row {number}\n" for number in range(60))
    repo = make_repo(tmp_path / "project", {"calc.py": CALC, "rows.txt": rows, "notes.txt": "Notes.\n"})
    write_files(repo, {".netrc": NETRC, ".env": "A=1\n"})
    out = forged(Path(__file__).parent / "format_1", ("@TOKEN@", TOKEN))
    result = check(out, repo=repo, issue=f"{ISSUE} My token is {TOKEN}")
    assert (result.status, result.remarks) == ("verified", []) and "blob.bin, scratch.txt" in result.notes[0]
    for change in (('"added":["Notes.', '"added":["Other.'), ('"removed":["    return a - b', '"removed":["x')):
        assert check(forged(out, change), repo=repo).status in ("unconfirmed", "contradicted")


def test_a_long_output_in_a_new_order_each_time(run, check, forged):
    lines = "[f'case number {n} is fine' for n in random.sample(range(300), 300)]"
    shuffled = f"""python -S -c "import random; print(*{lines}, '300 passed', sep=chr(10))"; {WEAK}"""
    solved = run(view(), fix(), bash(shuffled), submit("o3"))
    assert "bytes left out" in solved.result.proof.after.output
    assert check(solved.result.out).status == "verified"

    def hide_the_count(records):
        for proof in (records[-2]["replies"][0]["proof"], records[-1]["proof"]):
            proof["after"]["output"] = proof["after"]["output"].replace("300 passed", "")

    assert kinds(check(forged(solved.result.out, hide_the_count))) >= {("differs", "o4")}


def test_an_image_region(run, check, forged, repo):
    write_files(repo, {"plot.png": encoded(scene("red"))})
    git(repo, "add", "plot.png")
    region = [{"source": "o2", "region": [50, 80, 100, 120]}]
    out = run(view(), view("plot.png"), edit("calc.py", "a - b", "a + b", region), bash(WEAK), submit("o4")).result.out
    assert (result := check(out)).status == "verified" and result.citations.reproduced == 1

    def repaint(records):
        image = to_record(scene("blue"), "plot.png")
        records[3]["replies"][0]["image"] = image.model_dump()
        records[4]["replies"][0]["citations"][0]["crop"] = crop(image, region[0]["region"]).model_dump()

    result = check(forged(out, repaint), cited_only=True)
    assert (result.status, kinds(result)) == ("unconfirmed", {("differs", "o2"), ("unconfirmed", "o3")})
