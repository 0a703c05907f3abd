"""Scripts for later rounds of the fix to `add`."""

from support.actions import CHECK, bash, cite, edit, submit

REQUEST = "Make add accept numbers given as text."
TEXT_CHECK = """python -c 'from calc import add; assert add("2", "3") == 5'"""
SECOND = [
    edit("calc.py", "return a + b", "return float(a) + float(b)", cite("request", "accept numbers given as text")),
    bash(TEXT_CHECK),
    submit("o2"),
]
LAST_REQUEST = "Call the total a sum in its label."
THIRD = [
    bash("tail -3 calc.py"),
    edit("calc.py", "total of", "sum of", cite("request", "Call the total a sum")),
    bash(CHECK),
    submit("o3"),
]
