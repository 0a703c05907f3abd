"""`ctxagent policy`."""

import contextlib
import json
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Annotated, Any

from rich.console import Console
from rich.table import Table
from rich.text import Text
from typer import Argument, Option

from ctxagent.agent.events import Listener
from ctxagent.agent.policies.choose import for_remembered_server
from ctxagent.cli import options
from ctxagent.cli.live import LiveView
from ctxagent.cli.running import Interrupted, messages, reported_errors, run_interruptibly
from ctxagent.common.records import updated
from ctxagent.common.text import printable
from ctxagent.store import Config, InputError, load_config
from ctxagent.store.policy import Lineage, Promotion
from ctxagent.store.registry import Registry
from ctxagent.training.nightly import serving

Policy = Annotated[str, Argument(metavar="POLICY", help="A version, such as v3.")]
PolicyOrServed = Annotated[str | None, Argument(metavar="POLICY", help="A version. By default the served one.")]
Server = Annotated[
    str | None, Option(metavar="URL", help="Your vLLM. By default `ctxagent serve`, or the one that was last named.")
]


def list_(as_json: options.Json = False) -> None:
    """List the versions, with their scores on the night that they were judged."""
    with reported_errors(as_json=as_json):
        registry = Registry()
        promotions = registry.promotions()
        versions = [(each, _state(each.id, registry)) for each in registry.versions()]
    if as_json:
        listed = [each.model_dump(mode="json", exclude={"recipe"}) | {"state": state} for each, state in versions]
        served = promotions.current and promotions.current.policy
        print(
            json.dumps({"served": served, "policies": listed, "history": promotions.model_dump(mode="json")["history"]})
        )
    elif not versions:
        print("There is no policy yet. `ctxagent nightly --repo REPO` makes one.")
    else:
        table = Table("Policy", "State", "Made", "Night", "Parent", "Held-out", "Base", box=None)
        for each, state in versions:
            score = f"{each.scores['held_out'].value:.1%}" if "held_out" in each.scores else ""
            cells = (
                each.id,
                state,
                f"{each.created_at:%Y-%m-%d}",
                each.night or each.kind,
                each.parent,
                score,
                each.base,
            )
            table.add_row(*(Text(printable(str(cell or ""))) for cell in cells))
        Console(highlight=False).print(table)


def show(policy: PolicyOrServed = None, as_json: options.Json = False) -> None:
    """Show a version's lineage: its data, settings, seed, code and scores."""
    with reported_errors(as_json=as_json):
        registry = Registry()
        lineage = registry.lineage(policy or _served(registry))
        where = {"state": _state(lineage.id, registry), "folder": str(registry.folder(lineage.id))}
    print(json.dumps(lineage.model_dump(mode="json") | where) if as_json else printable(_described(lineage, where)))


def promote(
    policy: Policy,
    base_url: Server = None,
    as_json: options.Json = False,
    config_file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Serve POLICY from now on, whatever the gate said of it."""
    _change(lambda config, view: serving.promote(policy, config, view), locals())


def rollback(
    base_url: Server = None,
    as_json: options.Json = False,
    config_file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Serve the policy before the current one. Run it again to go further back."""
    _change(serving.roll_back, locals())


def export(
    out: Annotated[Path, Option(metavar="DIR", help="A new folder.")],
    policy: PolicyOrServed = None,
    as_json: options.Json = False,
) -> None:
    """Copy a version out, as a standard PEFT folder with its lineage."""
    with reported_errors(as_json=as_json):
        serving.export(policy := policy or _served(Registry()), out.expanduser())
    print(json.dumps({"policy": policy, "out": str(out)}) if as_json else printable(f"Wrote {policy} to {out}."))


def sync(
    base_url: Server = None,
    watch: Annotated[bool, Option("--watch", help="Keep doing so, until Ctrl-C.")] = False,
    forget: Annotated[bool, Option("--forget", help="Only forget the server that was last named.")] = False,
    config_file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Load the promoted policy into your own vLLM, as after its restart, and unload retired ones."""
    with reported_errors(), contextlib.suppress(Interrupted):
        if forget:
            Registry().remember_server(None)
            print("No server is remembered now.")
            return
        config = _config(locals())
        run_interruptibly(serving.sync(config, LiveView(messages, config.model.secrets), watch=watch))
        print("The server is up to date.")


def _change(
    act: Callable[[Config, Listener], Coroutine[Any, Any, Promotion | None]], arguments: dict[str, Any]
) -> None:
    with reported_errors(as_json=arguments["as_json"]):
        config = _config(arguments)
        with LiveView(messages, config.model.secrets) as view:
            now = run_interruptibly(act(config, view))
    if arguments["as_json"]:
        print(json.dumps({"served": now and now.policy, "name": now and now.served_name}))
    elif not now:
        print("No policy is promoted now, so `solve` picks its model as it did before the first night.")
    else:
        print(f"{now.policy} is served, as {now.served_name}. Runs in progress keep their own policy.")


def _config(arguments: dict[str, Any]) -> Config:
    """The endpoint in the user's settings may be a hosted provider, so only one that is named here counts."""
    url = arguments["base_url"]
    config = load_config(arguments["config_file"], options.overrides(arguments["settings"], model={"base_url": url}))
    return config if url else updated(config, model=for_remembered_server(config.model))


def _served(registry: Registry) -> str:
    if not (current := registry.promotions().current):
        raise InputError("No policy has been promoted. Name one of those in `ctxagent policy list`.")
    return current.policy


def _state(policy: str, registry: Registry) -> str:
    current = registry.promotions().current
    states = dict(zip(reversed(current.line), ("served", "predecessor"), strict=False)) if current else {}
    return "pruned" if registry.is_pruned(policy) else states.get(policy, "stored")


def _described(lineage: Lineage, where: dict[str, str]) -> str:
    fields = lineage.model_dump(mode="json", exclude={"version", "recipe", "scores", "files"}) | where
    fields |= {
        name: f"{score.value:.1%} [{score.interval[0]:.1%}, {score.interval[1]:.1%}], n = {score.items}"
        for name, score in lineage.scores.items()
    }
    lines = [f"{name:<12}{json.dumps(v) if isinstance(v, dict) else v}" for name, v in fields.items() if v]
    return "\n".join([*lines, "--json adds its settings and the digests of its files."])
