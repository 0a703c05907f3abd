"""GitHub's published schemas, from its npm packages, and checks of a test server's traffic against them."""

import functools
import json
import re
import shutil
import subprocess
import tarfile

import pytest

PACKAGES = ("@octokit/graphql-schema@16.0.0", "@octokit/webhooks-schemas@7.6.1")
OPENAPI, OPENAPI_FILE = "@octokit/openapi@24.0.0", "package/generated/api.github.com.json"

# Run through the real schema, a reply comes out the same only if it has just the fields asked for, in their types.
_CHECK_QUERIES = """
import { readFileSync } from "node:fs";
import { schema as published } from "@octokit/graphql-schema";
import { buildClientSchema, graphqlSync } from "graphql";

const schema = buildClientSchema(published.json);
const typeResolver = (value, context, info, type) => (type.name === "Actor" ? "User" : "PullRequestReviewThread");
const results = JSON.parse(readFileSync(0, "utf8")).map(({ query, variables, data }) =>
  graphqlSync({ schema, source: query, variableValues: variables, rootValue: data, typeResolver }));
console.log(JSON.stringify(results));
"""
_FILLERS = {"string": "text", "integer": 1, "number": 1, "boolean": False, "array": []}


@functools.cache
def install(folder):
    """Fetch the schemas, once for all tests."""
    if not shutil.which("npm"):
        pytest.skip("needs npm, for GitHub's published schemas")
    folder.mkdir()
    quietly = {"cwd": folder, "check": True, "capture_output": True, "text": True}
    subprocess.run(["npm", "install", "--prefix=.", "--ignore-scripts", "--no-audit", *PACKAGES], **quietly)
    # Unpacked, this one would take 400 MB.
    with tarfile.open(folder / subprocess.run(["npm", "pack", OPENAPI], **quietly).stdout.split()[-1]) as archive:
        member = next(member for member in archive if member.name == OPENAPI_FILE)
        openapi = json.load(archive.extractfile(member))
    (folder / "check.mjs").write_text(_CHECK_QUERIES)
    webhooks = json.loads((folder / "node_modules/@octokit/webhooks-schemas/schema.json").read_text())
    return folder, openapi, webhooks


class Published:
    def __init__(self, folder, openapi, webhooks):
        self._folder, self._openapi, self._webhooks = folder, openapi, webhooks
        self.queries = []

    def checked(self, method, path, query, body, reply):
        """Check a request and its reply against the REST API's description. Returns the reply's body, filled up."""
        paths = self._openapi["paths"]
        fitting = [name for name in paths if re.fullmatch(re.sub(r"{[\w-]+}", "[^/]+", name), path)]
        operation = paths[min(fitting, key=lambda name: name.count("{"))][method.lower()]
        parameters = [_resolved(each, self._openapi) for each in operation["parameters"]]
        assert query.keys() <= {each["name"] for each in parameters if each["in"] == "query"}
        if body:
            schema = operation["requestBody"]["content"]["application/json"]["schema"]
            assert _checked(body, schema, self._openapi) == body, "The request lacks a required field."
        if reply.status >= 400:
            return reply.body
        response = _resolved(operation["responses"][str(reply.status)], self._openapi)
        if "content" not in response:
            return reply.body
        return _checked(reply.body, response["content"]["application/json"]["schema"], self._openapi)

    def event(self, name, payload):
        """Fill up and check a webhook's payload, which is what a workflow gets as its event."""
        return _checked(payload, self._webhooks["definitions"][f"{name}${payload['action']}"], self._webhooks)

    def check_queries(self):
        done = subprocess.run(
            ["node", "check.mjs"], cwd=self._folder, input=json.dumps(self.queries), capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        assert json.loads(done.stdout) == [{"data": each["data"]} for each in self.queries]


def _checked(value, schema, document):
    from jsonschema import Draft7Validator, ValidationError, validators

    def type_or_null(validator, types, instance, schema):
        if instance is not None or not schema.get("nullable"):  # OpenAPI 3.0's own way to allow null.
            yield from Draft7Validator.VALIDATORS["type"](validator, types, instance, schema)

    def enum_or_null(validator, values, instance, schema):
        if instance not in values and (instance is not None or not schema.get("nullable")):
            yield ValidationError(f"{instance!r} is not one of {values}")

    validator = validators.extend(Draft7Validator, {"type": type_or_null, "enum": enum_or_null})
    filled = _filled(value, schema, document)
    validator({name: document[name] for name in ("components", "definitions") if name in document} | schema).validate(
        filled
    )
    return filled


def _resolved(schema, document):
    while "$ref" in schema:
        schema = functools.reduce(dict.get, schema["$ref"].split("/")[1:], document)
    return schema


def _merged(schema, document):
    """One schema with all the parts of an `allOf`, and the first choice of a `oneOf` or an `anyOf`."""
    schema = _resolved(schema, document)
    parts = [*schema.get("allOf", ()), *(schema.get("oneOf") or schema.get("anyOf") or ())[:1]]
    for part in (_merged(part, document) for part in parts):
        properties = schema.get("properties", {})
        for name, field in part.get("properties", {}).items():
            properties = properties | {name: {"allOf": [properties[name], field]} if name in properties else field}
        required = [*schema.get("required", ()), *part.get("required", ())]
        schema = schema | part | {"properties": properties, "required": required}
    return {name: each for name, each in schema.items() if name not in ("allOf", "oneOf", "anyOf")}


def _filled(value, schema, document):
    """Add the required fields that `value` lacks. A field that the schema does not know is an error."""
    schema = _merged(schema, document)
    if value is ...:
        kind = schema.get("type", "object")
        if schema.get("nullable") or "null" in kind:
            return None
        value = schema["enum"][0] if "enum" in schema else _FILLERS.get(kind if isinstance(kind, str) else kind[0], {})
    if isinstance(value, list):
        return [_filled(item, schema["items"], document) for item in value]
    if not isinstance(value, dict):
        return value
    fields = dict.fromkeys(schema.get("required", ()), ...) | value
    return {name: _filled(field, schema["properties"][name], document) for name, field in fields.items()}
