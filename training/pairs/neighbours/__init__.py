"""Near neighbours: pairs whose two contexts differ in one decisive line. No code that they come from is run."""
