import pytest

from ctxagent.agent.delivery.annotations import place_of_test
from support.repos import write_files

CART = "class A:\n  def test_total(s): ...\nclass B:\n  def test_totals(s): ...\n  def test_total(s): ..."
FILES = {"tests/test_cart.py": CART, "web/cart.test.ts": "describe('cart', () => {\n  it('adds up (twice)', f)\n})\n"}


@pytest.mark.parametrize(
    ("test", "place"),
    [
        ("tests/test_cart.py::B::test_total[a::b]", ("tests/test_cart.py", 5)),
        ("tests.test_cart.A.test_total (value=1.5)", ("tests/test_cart.py", 2)),
        ("tests/test_cart.py::B::test_removed", ("tests/test_cart.py", None)),
        ("web/cart.test.ts::cart > adds up (twice)", ("web/cart.test.ts", 2)),
        ("example.com/shop/cart::TestTotal/empty", (None, None)),
        ("../outside.py::test", (None, None)),
        ("x" * 5000, (None, None)),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_test_is_found_by_its_id(tmp_path, test, place):
    write_files(tmp_path, {"outside.py": "test"})
    assert place_of_test(test, write_files(tmp_path / "project", FILES)) == place
