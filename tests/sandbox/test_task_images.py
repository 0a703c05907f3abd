"""Pulling many tasks' images, against an engine on loopback that counts pulls and holds images."""

import asyncio
import contextlib
import json
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest
from docker import APIClient

from ctxagent.common.errors import PullLimitError
from ctxagent.common.events import ignore
from ctxagent.sandbox.docker import task_images
from ctxagent.sandbox.docker.task_images import TaskImages
from ctxagent.store.config import SandboxConfig
from support.servers import Http, JsonServer

LIMIT = Http(500, {"message": "toomanyrequests: You have reached your unauthenticated pull rate limit."})


class Engine(JsonServer):
    """`images` maps each name to the image that it was built on, if any. Each takes 1 GB."""

    def __init__(self):
        self.images, self.refusals, self.most = {"own": None}, 0, 0
        super().__init__(self._answer)

    def _answer(self, request):
        url = urlsplit(request.path)
        query, name = dict(parse_qsl(url.query)), unquote(url.path).partition("/images/")[2].removesuffix("/json")
        if name == "create":
            self.refusals -= 1
            if self.refusals >= 0:
                return LIMIT
            self.images[query["fromImage"]] = None
            self.most = max(self.most, len(self.images) - 1)
            return {"status": "Done"}
        if name == "json":
            (label,) = json.loads(query["filters"])["label"]
            built = [name for name, base in self.images.items() if label == f"ctxagent.base=id-{base}"]
            return [{"Id": f"id-{name}", "RepoTags": [name], "Created": 0} for name in built]
        if name not in self.images:
            return Http(404, {"message": "No such image"})
        if request.method != "DELETE":
            return {"Id": f"id-{name}", "Size": 10**9}
        if name in self.images.values():
            return Http(409, {"message": "image has dependent child images"})
        del self.images[name]
        return []

    def client(self, **config):
        return TaskImages(APIClient(self.root.replace("http", "tcp"), version="1.44"), SandboxConfig(**config))


@pytest.fixture
def engine(monkeypatch, tmp_path):
    monkeypatch.setenv("CTXAGENT_HOME", str(tmp_path))
    monkeypatch.setattr(task_images, "SECONDS_BETWEEN_PULLS", 0)
    with Engine() as server:
        yield server


def use(images, *names, progress=ignore, **options):
    async def one(name):
        async with images.using(name, progress, **options):
            await asyncio.sleep(0.05)

    async def together():
        await asyncio.gather(*map(one, names))

    asyncio.run(together())


def test_pulled_images_stay_within_the_budget_and_go_at_the_end(engine):
    images = engine.client(image_budget_gb=2.5)
    use(images, "own", *"abcdef")
    assert engine.most == 2
    engine.images["environment"] = next(name for name in engine.images if name != "own")
    images.remove_used()
    assert list(engine.images) == ["own"]


def test_what_a_killed_batch_pulled_counts_and_what_is_in_use_or_prepared_stays(engine):
    use(engine.client(), "left", "prepared")
    use(engine.client(), "prepared", keep=True)

    async def beside_another_batch():
        async with (
            engine.client().using("busy", ignore),
            (images := engine.client(image_budget_gb=1)).using("new", ignore),
        ):
            pass
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(engine.client().using("new", ignore))
            images.remove_used()

    asyncio.run(beside_another_batch())
    assert set(engine.images) == {"own", "prepared", "busy", "new"}


def test_the_limit_on_pulls_is_waited_out_or_else_named(engine):
    engine.refusals, said = 3, []
    use(engine.client(), "a", progress=said.append)
    assert "a" in engine.images and sum("Waiting for the registry" in line for line in said) == 3
    engine.refusals = 1000
    with pytest.raises(PullLimitError, match="docker login"):
        use(engine.client(), "b")
