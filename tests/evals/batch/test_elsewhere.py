"""Batches in an image laid out like the official ones, and on a Ray cluster."""

import io
import json
import os
import signal
import subprocess
import tarfile
import tempfile

import pytest

from ctxagent.sandbox.docker.engine import connect
from support.actions import CHECK, WHOLE_FIX, bash, fix, submit, view
from support.command import CTXAGENT, wait_until
from support.docker import IMAGE, needs_docker
from support.repos import git, make_repo, write_files
from support.servers import ModelServer, by_turn
from support.tasks import FILES, FIXED, evaluate, save_rows, task

pytestmark = pytest.mark.full

DOCKERFILE = f"""
FROM {IMAGE}
COPY testbed /testbed
RUN mkdir -p /opt/miniconda3/bin /opt/miniconda3/envs/testbed/bin \\
 && ln -s $(command -v python3) /opt/miniconda3/envs/testbed/bin/python \\
 && echo 'conda() {{ PATH=/opt/miniconda3/envs/$2/bin:$PATH; }}' > /opt/miniconda3/bin/activate \\
 && chown -R 0:0 /testbed && (python3 -c 'import pytest' || pip install pytest)
"""
EVAL_SCRIPT = """#!/bin/bash
set -uxo pipefail
source /opt/miniconda3/bin/activate
conda activate testbed
cd /testbed
git checkout {commit} test_calc.py
git apply -v - <<'EOF_1'
{test_patch}
EOF_1
: '>>>>> Start Test Output'
grep -q uncommitted tox.ini && test -f built.so && python -m pytest -rA test_calc.py
: '>>>>> End Test Output'
git checkout {commit} test_calc.py
"""


@needs_docker
def test_an_image_laid_out_like_the_official_ones(tmp_path):
    repo = make_repo(tmp_path / "context/testbed", FILES | {"tox.ini": "", ".gitignore": "*.so"})
    commit = git(repo, "rev-parse", "HEAD").strip()
    write_files(repo, {"calc.py": FIXED})
    git(repo, "commit", "-qam", "The later fix")
    git(repo, "tag", "later")
    git(repo, "reset", "--hard", commit)
    write_files(repo, {"tox.ini": "# uncommitted\n", "built.so": "", "../Dockerfile": DOCKERFILE})
    context = io.BytesIO()
    with tarfile.open(fileobj=context, mode="w") as archive:
        archive.add(repo.parent, ".")
    building = connect(900).build(fileobj=io.BytesIO(context.getvalue()), custom_context=True, tag="sweb-like", rm=True)
    assert b'"error"' not in b"".join(building)

    row = task(None, image="sweb-like", base_commit=commit) | {"path": None, "test_cmd": None}
    row["eval_script"] = EVAL_SCRIPT.format(commit=commit, test_patch=row["test_patch"])
    script = [view(), bash("git log --all --oneline; cat tox.ini; ls"), fix(), bash(CHECK), submit("o4")]
    with ModelServer(by_turn(script)) as server:
        rows = [row, row | {"instance_id": "lost", "image": "localhost:1/no-such-image"}]
        summary = evaluate(tmp_path, rows, "--sandbox", "docker", "--base-url", server.url, code=3)
    assert summary["statuses"] == {"calc-1": "resolved", "lost": "image_missing"}
    assert summary["agent"]["proven"] == 1
    shown = server.completions[2]["messages"][-1]["content"]
    assert "later fix" not in shown and "# uncommitted" in shown and "built.so" in shown


def test_a_batch_on_two_ray_nodes_survives_the_loss_of_one(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Keeps every node on loopback.
    monkeypatch.setenv("RAY_TMPDIR", tempfile.gettempdir())
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "object_store_memory": 100 << 20, "node_ip_address": "127.0.0.1"}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    try:
        doomed = cluster.add_node(**node)
        repo = make_repo(tmp_path / "repo", FILES)
        tasks = save_rows(tmp_path / "tasks.jsonl", [task(repo, f"calc-{number}") for number in range(6)])
        with ModelServer(by_turn(WHOLE_FIX, delay=3)) as server:
            options = ["--tasks", tasks, "--out", tmp_path / "out", "--base-url", server.url, "--ray", cluster.address]
            with subprocess.Popen([CTXAGENT, "eval", "swebench", *options, "--json"], stdout=subprocess.PIPE) as batch:
                try:
                    # Each node holds two attempts, so the third to begin is proof that both are at work.
                    wait_until(lambda: sum(len(r["messages"]) == 2 for r in server.completions) >= 3, seconds=300)
                    cluster.remove_node(doomed, allow_graceful=False)
                    summary = json.loads(batch.communicate(timeout=400)[0])
                finally:
                    batch.send_signal(signal.SIGKILL)
    finally:
        cluster.shutdown()
    assert len(summary["resolved_ids"]) == 6
    assert 6 < sum(len(request["messages"]) == 2 for request in server.completions) <= 8
    assert os.path.exists(tmp_path / "out/attempts/calc-5/1/trajectory.jsonl")
