"""A small project with one bug and a suite, and ways to change it."""

from support.repos import write_files

PRICES = """\
def parse(text):
    return float(text.replace(",", ""))


def double(number):
    return number + 2
"""
TESTS = """\
import unittest

import prices


class PriceTest(unittest.TestCase):
    def test_plain(self):
        self.assertEqual(prices.parse("1.5"), 1.5)

    def test_thousands(self):
        self.assertEqual(prices.parse("1,000"), 1000)
"""
CONFIG = '[environment]\nsetup = "true"\n[checks]\ntest = "python -m unittest"\n'
PROJECT = {"prices.py": PRICES, "test_prices.py": TESTS, "ctxagent.toml": CONFIG, "README.md": "Parses prises.\n"}
THOUSANDS = "test_prices.PriceTest.test_thousands"
OLD_TEST = TESTS[TESTS.index("\n    def test_thousands") :]


def case(body, name="test_new"):
    head = "import unittest\n\nimport prices\n\n\nclass NewTest(unittest.TestCase):"
    return f"{head}\n    def {name}(self):\n        {body}\n"


GOOD_FIX = {"prices.py": ("+ 2", "* 2"), "test_new.py": case("self.assertEqual(prices.double(5), 10)")}
BREAKING_FIX = {"prices.py": ('",", ""', '",", "."'), "test_new.py": case('self.assertEqual(prices.parse("1,5"), 1.5)')}


def change(repo, edits):
    """Each edit is a file's new text, a pair of old and new text, or None to delete the file."""
    for path, edit in edits.items():
        if edit is None:
            (repo / path).unlink()
        elif isinstance(edit, tuple):
            text = (repo / path).read_text()
            assert edit[0] in text, (path, edit[0])
            (repo / path).write_text(text.replace(*edit))
        else:
            write_files(repo, {path: edit})
    return repo
