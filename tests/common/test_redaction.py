import base64
import json
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxagent.common.redaction.redactor import Redactor
from ctxagent.sandbox.output import BoundedOutput
from ctxagent.store import load_config
from ctxagent.store.secrets import redactor_for
from support.credentials import JWT, PASSWORD, PRIVATE_KEY, TOKEN, VENDOR_TOKENS
from support.repos import git, make_repo, write_files


@pytest.mark.parametrize(
    "value",
    ["placeholder", "not-needed", "lm-studio", "EMPTY", "sk-no-key-required", "your_api_key_here", "token-abc123",
     "postgres", "changeme", "disabled", "${API_KEY}", "<your key>", "sk-xxxxxxxxxxxx", "/run/secrets/key", "12345678"],
)  # fmt: skip
def test_a_placeholder_is_no_secret(value, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", value)
    assert redactor_for(load_config()).for_publishing(f"a {value} b") == f"a {value} b"


@pytest.mark.parametrize(
    "value", ["correcthorsebatterystaple", "correct-horse-battery", "Swordfish!", "XkqPzLmW", "zqxjkvbw", PASSWORD]
)
@pytest.mark.parametrize("name", ["DB_PASSWORD", "PGPASSWORD", "MYSQL_PWD", "my_api_key", "SECRET_KEY_BASE", "GH_PAT"])
def test_a_credential_in_the_environment_is_known(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    assert redactor_for().for_model(f"a {value} b") == "a [redacted] b"


@pytest.mark.parametrize(
    ("name", "value"),
    [("PWD", "/home/ada/Work"), ("GIT_CONFIG_KEY_0", "safe.directory"), ("TOKEN_FILE", "some-name.txt"),
     ("CACHE_KEY", "linux-build"), ("MAX_TOKENS", "20000001"), ("GIT_AUTHOR_NAME", "Ada Lovelace")],
)  # fmt: skip
def test_other_variables_are_not(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    assert redactor_for().for_publishing(value) == value


def test_every_source_of_values_is_known(monkeypatch):
    monkeypatch.setenv("LICENCE", "first-line-81\nsecond-line-82")
    monkeypatch.setenv("DATABASE_URL", "postgres://app:in%40the-url@db/x")
    settings = {
        "model": {"api_key": "the-models-83", "base_url": "http://127.0.0.1/v1?key=in-the-query"},
        "judge": {"api_key": "the-judges-84", "extra": {"headers": {"x-api-key": "in-a-table-85"}}},
        "environment": {"secrets": ["LICENCE"]},
    }
    redactor = redactor_for(load_config(overrides=settings), ["in-a-file-86"])
    text = "second-line-82 in@the-url the-models-83 in-the-query the-judges-84 in-a-table-85 in-a-file-86"
    assert set(redactor.for_model(text).split()) == {"[redacted]"}


@pytest.mark.parametrize("user", ["", "a", "ab"])
def test_a_known_value_is_hidden_in_other_spellings(user):
    value = 'pä"ss/word&77'
    redactor, encoded = Redactor([value]), base64.b64encode(f"{user}:{value}".encode()).decode()
    assert redactor.for_model(f"{json.dumps(value)} {quote(value, safe='')}") == '"[redacted]" [redacted]'
    assert len(redactor.for_model(encoded).replace("[redacted]", "")) < 10


@given(st.sampled_from(VENDOR_TOKENS), st.text(), st.sampled_from([*" \n\"'=:/", "\\n", "%20", "\x1b[31m"]))
def test_the_model_sees_no_vendors_token(token, text, edge):
    assert token[-12:] not in Redactor().for_model(text + edge + token + edge + text)


def test_colour_inside_a_token_does_not_disguise_it():
    assert Redactor().for_model(f"\x1b[01;31m\x1b[K{TOKEN[:4]}\x1b[m\x1b[K{TOKEN[4:]}") == "[redacted]"


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        (JWT, JWT[-10:]),
        (PRIVATE_KEY, PRIVATE_KEY[60:90]),
        (json.dumps(PRIVATE_KEY), PRIVATE_KEY[-60:-35]),
        ("".join(f"{n}\t{line}\n" for n, line in enumerate(PRIVATE_KEY.split("\n")[:3])), PRIVATE_KEY[110:140]),
        (PRIVATE_KEY[100:], PRIVATE_KEY[110:140]),
        ('password = "hunter2hunter"', "hunter2"),
        ("DB_PASSWORD=CorrectHorseBattery", "Horse"),
        ("password: correct-horse-battery", "horse"),
        ('{\\"password\\": \\"Swordfish!\\"}', "Sword"),
        ("<password>hunter2hunter</password>", "hunter2"),
        ("machine example.org login ada password hunter2hunter", "hunter2"),
        ("redis://:hunter@cache", "hunter"),
        ("https://maps.example/x?key=Zk81hQp0Lm3Xv9Rt2", "Zk81"),
    ],
)
def test_what_fixtures_hold_reaches_the_model_and_is_not_published(text, secret):
    assert secret in text and Redactor().for_model(text) == text
    assert secret not in Redactor().for_publishing(text)
    assert secret not in redactor_for(load_config(overrides={"agent": {"redact": True}})).for_model(text)


@pytest.mark.parametrize(
    "text",
    ["password = request.form.password", "password=new_password,", "password: SecretStr", "token = self.tokens2[0]",
     "PASS: test_utf8-names",
     'token = "punctuation"', "the password is incorrect", 'HEADER = "-----BEGIN RSA PRIVATE' + ' KEY-----"',
     "password: ${{ secrets.DB }}", "pip install sk-learn-compatible-estimators", '"password": "Contraseña"'],
)  # fmt: skip
def test_code_is_published_as_it_is(text):
    assert Redactor().for_publishing(text) == text


@pytest.mark.parametrize("secret", [TOKEN, PASSWORD])
def test_no_half_survives_the_limit_on_output(secret):
    redactor = Redactor([PASSWORD])
    for shift in range(len(secret) + 1):
        output = BoundedOutput(500)
        output.add(f"{' ' * (250 - shift)}{secret}{' ' * 900}{secret}{' ' * (250 - shift)}".encode())
        shown = redactor.for_model(output.text())
        assert not any(secret[start : start + 6] in shown for start in range(4, len(secret) - 5))


@pytest.mark.parametrize("secret", [TOKEN, PASSWORD])
def test_no_half_survives_a_test_runners_ellipsis(secret):
    assert Redactor([PASSWORD]).for_model(f"'{secret[:12]}...{secret[-8:]}'").replace("[redacted]", "") in (
        "''",
        "'...'",
    )


@pytest.mark.parametrize(
    ("files", "added", "shown"),
    [
        ({"a.py": f"x = '{TOKEN}'\n"}, "a.py", "a.py"),
        ({"dir/ü b.txt": f"++ {PASSWORD}\n"}, "dir/ü b.txt", "dir/ü b.txt"),
        ({"key": PRIVATE_KEY}, "key", "key"),
        ({"wide.txt": TOKEN.encode("utf-16")}, "wide.txt", "wide.txt"),
        ({"old.py": f"y = 2\nkey = '{VENDOR_TOKENS[1]}'\n"}, None, "old.py"),
        ({"old.py": "y = 1\n", "a.py": f"moved = '{VENDOR_TOKENS[1]}'\n"}, None, "a.py"),
        ({"a.py": f"password = 'hunter2hunter'\njwt = '{JWT}'\nlike = 'ghp_{'x' * 36}'\n"}, None, "a.py"),
        ({"a.py": "password = read_password()\n", "image": bytes(range(256))}, None, None),
    ],
)
def test_secrets_in_a_patch(tmp_path, files, added, shown):
    repo = make_repo(tmp_path, {"a.py": "x = 1\n", "old.py": f"y = 1\nkey = '{VENDOR_TOKENS[1]}'\n"})
    git(write_files(repo, files), "add", "--all")
    patch, redactor = git(repo, "diff", "--cached", "--binary").encode(), Redactor([PASSWORD])
    assert (redactor.leak_in_patch(patch), redactor.secret_in_patch(patch)) == (added, shown)
