"""Ways to report a wrong result. No held-out wording is trained on, and neither list has the demo's."""

TRAINING = [
    "{call} {does}, expected {want}.",
    "`{call}` {does} instead of {want}.",
    "Bug in {file}: {call} should be {want}, but it {does}.",
    "{name} is wrong. {call} {does}; the right answer is {want}.",
    "I expected {want} from {call}, and it {does}.",
    "Wrong result from `{name}`\n\n`{call}` {does}. It should give `{want}`.",
    "The tests fail: {call} {does} where {want} is wanted.",
    "Please fix {name}. With {call} it {does}, not {want}.",
    "{call} must equal {want}. Right now it {does}.",
    "Something is off in {file}. {call} {does} although {want} is correct.",
    "Steps: call {call}\nExpected: {want}\nActual: it {does}",
    "Why is it that {call} {does}? Surely that is {want}.",
    "Regression: {call} used to give {want}. Now it {does}.",
    "`{name}` in `{file}` miscalculates: {call} {does} rather than {want}.",
    "{call} {does}. That should be {want}.",
    "Our check that {call} is {want} fails, because it {does}.",
    "hi, {call} {does} for me, i think it should be {want}. thanks!",
    "Incorrect output\n\n{call} {does}\nshould be {want}",
    "{name} gives wrong answers. For example {call} ought to be {want}.",
    "A customer noticed that {call} {does}. They were promised {want}.",
    "Fix {file} so that {call} == {want}. Today it {does}.",
    "pytest is red. {call} {does}, while the test wants {want}.",
    "There is a typo somewhere in {name}: {call} {does} and not {want}.",
    "[bug] {call} {does} (correct value: {want})",
]

HELD_OUT = [
    "Got a surprise from {call}: it {does}. By my reckoning the result is {want}.",
    "## What happened\n{call} {does}.\n\n## What I wanted\n{want}",
    "Could someone look at {name}? {want} is what {call} is meant to produce, yet it {does}.",
    "According to the spec, {call} evaluates to {want}. The shipped version {does}.",
    "BROKEN: {call} {does}!! We need {want} there. See {file}.",
    "After upgrading, our report shows nonsense. I traced it to {call}, which {does} when {want} would make sense.",
    "Working it out on paper I get {want}, whereas {call} {does}.",
    "Mismatch in {file} -- observed: {call} {does}; desired: {want}.",
]
