collect_ignore = ["state"]  # pytest would take its test_output.txt files for doctests.
