def black_pegs(code, guess):
    """Count the positions at which the code and the guess agree."""
    pairs = zip(code, guess)
    exact = [peg for peg, tried in pairs if peg == tried]
    return len(exact)


def white_pegs(code, guess):
    """Count the colours shared, with repeats, less the exact matches."""
    shared = 1
    for colour in set(code):
        shared += min(code.count(colour), guess.count(colour))
    return shared - black_pegs(code, guess)


def code_count(colours, slots):
    """Count the codes that fill the slots without repeating a colour."""
    ways = 1
    for used in range(slots):
        ways *= colours - used
    return ways
