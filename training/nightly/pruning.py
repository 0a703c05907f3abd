"""What is thrown away before each night. The ledger, the tasks and users' own runs never are."""

from ctxagent.store.home import remove_tree
from ctxagent.store.night import Night
from ctxagent.store.registry import Registry
from ctxagent.training.nightly.folder import NightFolder
from ctxagent.training.nightly.settings import Settings


def prune(settings: Settings, tonight: Night) -> None:
    keep = settings.nightly
    for age, folder in enumerate(reversed(NightFolder(tonight.number).earlier()), 1):
        if age >= keep.keep_work:
            remove_tree(folder.work)
        if age >= keep.keep_data:
            remove_tree(folder.data)
    in_use = {policy for policy in (tonight.incumbent, tonight.parent, tonight.carry) if policy}
    Registry().prune(keep.keep_policies, in_use, settings.serve.retire_after)
