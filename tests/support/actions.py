"""Tool calls for a scripted model, and a small project with one bug."""

CALC = """\
def add(a, b):
    return a - b


def scale(values, factor):
    scaled = [value * factor for value in values]
    return scaled


def describe(total):
    label = f"total of {total}"
    return label
"""
ISSUE = "add(2, 3) returns -1 where 5 is expected."
CHECK = "python -c 'from calc import add; assert add(2, 3) == 5'"


def cite(source, quote):
    return [{"source": source, "quote": quote}]


def bash(command, evidence=None):
    return "bash", {"command": command} | ({"evidence": evidence} if evidence else {})


def view(path="calc.py", start=None, end=None):
    return "view", {"path": path} | ({"start": start, "end": end} if start else {})


def edit(path, old, new, evidence=()):
    return "edit", {"path": path, "old": old, "new": new, "evidence": list(evidence)}


def submit(proof="o1"):
    return "submit", {"summary": "add subtracted.", "proof": proof}


def write(path, text):
    return bash(f"mkdir -p $(dirname {path}); cat > {path} <<'EOF'\n{text}\nEOF")


BUG = cite("o1", "return a - b")
FROM_ISSUE = cite("issue", "returns -1 where 5 is expected")


def fix(evidence=BUG):
    return edit("calc.py", "return a - b", "return a + b", evidence)


WHOLE_FIX = [view(), fix(), bash(CHECK), submit("o3")]
