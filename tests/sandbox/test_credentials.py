import contextlib
import json

import pytest

from ctxagent.sandbox.snapshot import take_snapshot
from ctxagent.store import InputError
from support.actions import bash
from support.credentials import JWT, PASSWORD, PRIVATE_KEY, TOKEN, noise
from support.repos import git, git_in, make_repo, write_files

NAMES = """
    .netrc id_rsa keys/id_ed25519_work .aws/credentials .aws/config .ssh/deploy .kube/config .docker/config.json
    prod.env .env api/.env.production .envrc .npmrc .pypirc .pgpass .git-credentials server.pem TLS.KEY a.p12 a.jks
    service-account.json prod.tfvars terraform.tfstate.backup secrets.yaml .streamlit/secrets.toml secrets/db
"""
CREDENTIALS = dict.fromkeys(NAMES.split(), "anything") | {
    "notes.txt": f"remember {TOKEN}",
    "tests/test_live.py": f"KEY = '{TOKEN}'",
    "wide.txt": f"token {TOKEN}".encode("utf-16"),
    "unmarked.txt": f"token {TOKEN}".encode("utf-16-be"),
    "large.csv": "a,b\n" * ((1 << 20) - 2) + TOKEN,
    "cache.sqlite": b"SQLite\0\0\1" + TOKEN.encode(),
    "project-1a2b.json": json.dumps({"type": "service_account", "private_key": PRIVATE_KEY}),
    "deploy": PRIVATE_KEY,
    "db.ini": "[db]\npassword = correct-horse-battery\n",
    "database.yml": f"url: postgres://app:{noise('url', 12)}@db/app\n",
    "run.sh": f"export MAPS_KEY={noise('maps', 32)}\n",
    "session.txt": JWT,
    "local_settings.py": f"DB_PASSWORD = '{PASSWORD}'\n",
    "client.js": f"const apiKey = '{noise('client', 32)}'\n",
}
ORDINARY = {
    "secrets.py": "def token():\n    return make_token2(password=new_password)\n",
    "credentials.go": "package credentials\n",
    "id_generator.py": "",
    "id_rsa.pub": "ssh-rsa " + noise("public", 200),
    "ca.pem": f"-----BEGIN CERTIFICATE-----\n{noise('ca', 64)}\n-----END CERTIFICATE-----\n",
    ".env.example": "API_KEY=your-api-key-here\nDB_PASSWORD=hunter2hunter\n",
    "tests/test_login.py": f"login(password='hunter2hunter', token='{JWT}')\n",
    "src/login.test.js": "login({password: 'S3cret!pass'})\n",
    "demo.py": "login(password='hunter2hunter')\n",
    "README.md": f"export GITHUB_TOKEN=ghp_{'x' * 36}\n",
    "compose.yml": "POSTGRES_PASSWORD: postgres\nurl: postgres://user:password@db\nsecret: db-credentials\n",
    "package-lock.json": '{"js-tokens": "^4.0.0", "registry-auth-token": "^3.0.1-beta"}',
}


def taken(folder, **options):
    with contextlib.closing(take_snapshot(folder, **options)) as snapshot:
        files = git_in(snapshot, "ls-files").split()
        assert files == snapshot.paths and not any((snapshot.root / path).exists() for path in snapshot.withheld)
        return snapshot


@pytest.mark.parametrize("state", ["untracked", "staged", "no commit", "no git"])
def test_credentials_stay_out_and_ordinary_files_go_in(tmp_path, state):
    if state in ("untracked", "staged"):
        make_repo(tmp_path, {"demo.py": ""})
    write_files(tmp_path, CREDENTIALS | ORDINARY)
    if state in ("staged", "no commit"):
        git(tmp_path, "init")
        git(tmp_path, "add", "--all")
    for snapshot in (taken(tmp_path), taken(tmp_path)):
        assert set(snapshot.withheld) == set(CREDENTIALS) and set(snapshot.paths) == set(ORDINARY)
        assert PASSWORD in snapshot.secrets


def test_only_the_projects_own_commits_vouch_for_a_file(repo, tmp_path):
    git(repo, "submodule", "add", str(make_repo(tmp_path / "lib", {"fixture.pem": PRIVATE_KEY})), "lib")
    write_files(repo, {"src/fixture.pem": PRIVATE_KEY})
    assert taken(repo).withheld == ["lib/fixture.pem", "src/fixture.pem"]
    git(repo, "add", "--all")
    git(repo, "commit", "--message=Fixtures")
    write_files(repo, {"lib/.netrc": "x", "src/.netrc": "x"})
    make_repo(repo / "dotfiles", {".netrc": "x", "vimrc": ""})
    assert taken(repo).withheld == ["dotfiles/.netrc", "lib/.netrc", "src/.netrc"]
    assert taken(repo / "src").paths == ["fixture.pem"]


def test_a_pattern_lets_files_in_even_if_git_ignores_them(repo):
    files = {".gitignore": ".env\ncerts/\n", ".env": f"PASSWORD='{PASSWORD}'", "certs/a.pem": PRIVATE_KEY}
    write_files(repo, files | {".netrc": "x", "b.pem": "x", "node_modules/m/c.pem": "x"})
    before, after = taken(repo), taken(repo, let_in=["./.env", "*.pem"])
    assert (before.withheld, after.withheld) == ([".netrc", "b.pem"], [".netrc"])
    assert set(after.paths) - set(before.paths) == {".env", "b.pem", "certs/a.pem"}
    assert PASSWORD in before.secrets and PRIVATE_KEY.split("\n")[1] in after.secrets
    with pytest.raises(InputError, match="let_in"):
        taken(repo, let_in=["!"])


def test_a_secret_typed_into_a_committed_file_is_hidden(run, tmp_path):
    files = {"prod.env": "DB_PASSWORD=changeme\n", "settings.py": 'DB_PASSWORD = "fixture-4417-x"\n'}
    repo = make_repo(tmp_path / "edited", files)
    git(repo, "update-index", "--assume-unchanged", "prod.env")
    write_files(
        repo,
        {
            "prod.env": "DB_PASSWORD=Zq81kkv0Ppw3\n",
            "settings.py": files["settings.py"] + 'API_KEY = "w7Rt5Yu2Io9PaS"\n',
        },
    )
    shown = run(bash("cat prod.env settings.py"), repo=repo).replies["o1"].text
    assert "Zq81" not in shown and "w7Rt" not in shown and "fixture-4417-x" in shown
