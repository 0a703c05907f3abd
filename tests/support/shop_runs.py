"""Real runs on a small shop, with a scripted model: the kinds of result that a reviewer has to tell apart."""

from ctxagent import agent
from ctxagent.store import load_config
from ctxagent.store.config_sources import merge_settings
from support.actions import bash, cite, edit, view, write
from support.changes import CONFIG
from support.changes import TESTS as PARSE_TESTS
from support.repos import make_repo
from support.servers import ModelServer

PRICES = '''\
"""Prices, as customers type them."""

FREE_SHIPPING = 50


def parse(text):
    return float(text.replace(",", ""))


def shipping(subtotal):
    """Orders of FREE_SHIPPING or more ship for free."""
    if subtotal > FREE_SHIPPING:
        return 0
    return 5
'''
TESTS = f"""\
{PARSE_TESTS}
    def test_small_order(self):
        self.assertEqual(prices.shipping(20), 5)
"""
FILES = {"prices.py": PRICES, "test_prices.py": TESTS, "old.txt": "Unused notes.\n", "ctxagent.toml": CONFIG}
SHIPPING = "An order of exactly 50 is charged for shipping\n\nThe banner promises free delivery from 50 upwards."
COMMA = 'A decimal comma is dropped\n\nparse("1,5") gives 15 where 1.5 is expected.'


def shop(folder):
    return make_repo(folder, FILES)


def proving(check, reply, summary):
    """The last two calls of a run, of which the first gets the id `reply`."""
    return [bash(f"python -c 'import prices; assert {check}'"), ("submit", {"summary": summary, "proof": reply})]


FREE = [
    bash("grep -n -B3 -A2 'subtotal' prices.py test_prices.py"),
    edit("prices.py", "subtotal > FREE", "subtotal >= FREE", cite("o1", "if subtotal > FREE_SHIPPING:")),
    *proving("prices.shipping(50) == 0", "o3", "shipping() left out an order that is exactly at the limit."),
]
_TAKES_COMMAS = [
    bash("cat prices.py test_prices.py old.txt"),
    edit("prices.py", '",", ""', '",", "."', cite("o1", 'text.replace(",", "")')),
]
BREAKS = [*_TAKES_COMMAS, *proving('prices.parse("1,5") == 1.5', "o3", "A comma is now a decimal mark.")]
BREAKS.append(BREAKS[-1])
REWRITES = [
    *_TAKES_COMMAS,
    edit("test_prices.py", '"1,000"), 1000)', '"1,000"), 1.0)', cite("o1", 'prices.parse("1,000"), 1000')),
    edit("test_prices.py", TESTS[TESTS.index("\n    def test_small") :], "", cite("o1", "def test_small_order(self):")),
    bash("rm old.txt; echo 'Commas are decimal marks.' > NOTES.md", cite("issue", "where 1.5 is expected")),
    write("try_it.py", "print(1)"),
    *proving('prices.parse("1,5") == 1.5', "o7", "A comma is now a decimal mark."),
]
SPACES = [
    view("prices.py"),
    edit("prices.py", "text.replace", 'text.replace(" ", "").replace', cite("request", "with spaces, as in 1 000")),
    *proving('prices.shipping(50) == 0 and prices.parse("1 000") == 1000', "o3", "parse() now drops spaces."),
]
CHEAPER = [
    view("prices.py"),
    edit(
        "prices.py",
        "return 5",
        "return 4",
        cite("request", "Shipping costs 4 now") + cite("patch", "if subtotal >= FREE_SHIPPING:"),
    ),
    edit("test_prices.py", "shipping(20), 5", "shipping(20), 4", cite("request", "Shipping costs 4 now")),
    *proving("prices.shipping(49) == 4", "o5", "Shipping now costs 4."),
]
CHEAPER.insert(1, view("test_prices.py"))


def _with_model(script, sections, work):
    with ModelServer(script) as model:
        return work(load_config(overrides=merge_settings({"model": {"base_url": model.url}}, sections))).out


def solved(repo, issue, script, out, attach=(), **sections):
    return _with_model(script, sections, lambda config: agent.solve(repo, issue, attach=attach, config=config, out=out))


def revised(run, request, script, out, **sections):
    return _with_model(script, sections, lambda config: agent.revise(run, request, config=config, out=out))


def three_rounds(folder):
    first = solved(shop(folder / "shop"), SHIPPING, FREE, folder / "runs/first")
    second = revised(first, "Customers also type prices with spaces, as in 1 000.", SPACES, folder / "runs/second")
    return (
        first,
        second,
        revised(second, "Shipping costs 4 now.\n\nSee the new price list.", CHEAPER, folder / "runs/third"),
    )
