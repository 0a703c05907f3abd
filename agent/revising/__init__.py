"""Later rounds: going on from a finished run or a pull request, with a reviewer's request."""
