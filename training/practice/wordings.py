"""Ways to report a wrong result. No held-out wording is trained on. One in four shows the call."""

TRAINING = [
    "I asked for {what} and got {got}. It should be {want}.",
    "For {what} I get {got} instead of {want}.",
    "Bug: {what} should be {want}, but we see {got}.",
    "I expected {want} as {what}, and was given {got}.",
    "Wrong result\n\nWhen I look up {what}, I get {got}. It should give `{want}`.",
    "Please fix {what}. We get {got}, not {want}.",
    "Steps: work out {what}\nExpected: {want}\nActual: {got}",
    "Why do I get {got} for {what}? Surely that is {want}.",
    "Regression: {what} used to be {want}. Now I get {got}.",
    "hi, im getting {got} for {what}, i think it should be {want}. thanks!",
    "A customer was shown {got} as {what}. They were promised {want}.",
    "[bug] {got} for {what} (correct value: {want})",
    "Our records have {want} as {what}, but the program answers with {got}.",
    "Incorrect output for {what}\n\ngot {got}\nwanted {want}",
    "Since the last release, asking for {what} ends with {got}. The right answer is {want}.",
    "Something is off with {what}: {want} is correct, and I keep getting {got}.",
    "Support ticket: the user wants {what} and sees {got}. By the rules it is {want}.",
    "That can't be right. It reports {got} for {what}, when it has to be {want}.",
    "`{call}` gives {got}, expected {want}.",
    "I call {call} for {what} and get {got} rather than {want}.",
    "The tests fail: {call} ends with {got} where {want} is wanted.",
    "To reproduce:\n\n```python\n{call}\n```\n\nI get {got}. I expected `{want}`.",
    "{call} must equal {want}. Right now it gives {got}.",
    "Our check that {call} is {want} fails with {got}.",
]

HELD_OUT = [
    "Got a surprise when I checked {what}: {got}. By my reckoning the result is {want}.",
    "## What happened\nI looked at {what}, and saw {got}.\n\n## What I wanted\n{want}",
    "Could someone look into {what}? It is meant to be {want}, yet what comes back is {got}.",
    "According to the spec, {what} is {want}. The shipped version produces {got}.",
    "BROKEN!! We need {want} for {what} and all we get is {got}.",
    "Working out {what} on paper I get {want}, whereas your code comes up with {got}.",
    "After upgrading, our report shows nonsense. I traced it to {call}: {got}, when {want} would make sense.",
    "Mismatch in {call} -- observed: {got}; desired: {want}.",
]
