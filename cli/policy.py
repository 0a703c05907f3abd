"""`ctxagent policy`: the versions that `nightly` has stored, and which of them is served."""

import contextlib
import json
from pathlib import Path
from typing import Annotated

from rich.console import Console
from rich.table import Table
from rich.text import Text
from typer import Argument

from ctxagent.cli import options
from ctxagent.cli.options import flag, option
from ctxagent.cli.progress import ProgressDisplay
from ctxagent.cli.running import Interrupted, reported_errors, run_interruptibly
from ctxagent.common.records import updated
from ctxagent.common.text import printable
from ctxagent.models.trained import for_remembered_server
from ctxagent.store import Config, InputError
from ctxagent.store.policy import Lineage, Promotion
from ctxagent.store.registry import Registry
from ctxagent.training.nightly import serving

Policy = Annotated[str, Argument(metavar="POLICY", help="A version, such as v3.")]
PolicyOrServed = Annotated[str | None, Argument(metavar="POLICY", help="A version. By default the served one.")]
Server = Annotated[
    str | None, option("URL", "Your own vLLM server. By default `ctxagent serve`, or the last one named.")
]


def list_versions(as_json: options.Json = False) -> None:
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
    """Serve POLICY from now on, whatever the promotion test said of it."""
    with reported_errors(as_json=as_json):
        config = _config(config_file, settings, base_url)
        with ProgressDisplay(config.model.secrets) as progress:
            served = run_interruptibly(serving.promote(policy, config, progress))
    _report_served(served, as_json)


def rollback(
    base_url: Server = None,
    as_json: options.Json = False,
    config_file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Serve the policy before the current one. Run it again to go further back."""
    with reported_errors(as_json=as_json):
        config = _config(config_file, settings, base_url)
        with ProgressDisplay(config.model.secrets) as progress:
            served = run_interruptibly(serving.roll_back(config, progress))
    _report_served(served, as_json)


def export(
    out: Annotated[Path, option("DIR", "The folder to write. It must be new.")],
    policy: PolicyOrServed = None,
    as_json: options.Json = False,
) -> None:
    """Copy a version out, as a standard PEFT folder with its lineage."""
    with reported_errors(as_json=as_json):
        serving.export(policy := policy or _served(Registry()), out.expanduser())
    print(json.dumps({"policy": policy, "out": str(out)}) if as_json else printable(f"Wrote {policy} to {out}."))


def sync(
    base_url: Server = None,
    watch: Annotated[bool, flag("--watch", "Keep doing so, until Ctrl-C.")] = False,
    forget: Annotated[bool, flag("--forget", "Only forget the server that was last named.")] = False,
    config_file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Load the promoted policy into your own vLLM, as after its restart, and unload retired ones."""
    with reported_errors(), contextlib.suppress(Interrupted):
        if forget:
            Registry().remember_server(None)
            print("No server is remembered now.")
            return
        config = _config(config_file, settings, base_url)
        run_interruptibly(serving.sync(config, ProgressDisplay(config.model.secrets), watch=watch))
        print("The server is up to date.")


def _config(file: Path | None, settings: list[str] | None, url: str | None) -> Config:
    """Load the configuration for `url`, or for the remembered server. The user's usual endpoint may be a provider's."""
    config = options.read_config(file, settings, model={"base_url": url})
    return config if url else updated(config, model=for_remembered_server(config.model))


def _report_served(served: Promotion | None, as_json: bool) -> None:
    if as_json:
        print(json.dumps({"served": served and served.policy, "name": served and served.served_name}))
    elif served:
        print(f"{served.policy} is served, as {served.served_name}. Runs in progress keep their own policy.")
    else:
        print("No policy is promoted now, so `solve` picks its model as it did before the first night.")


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
