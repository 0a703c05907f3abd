def snake_case(name):
    """Put '_' before capitals, lower all, and strip leading '_'."""
    result = ""
    for letter in name:
        if letter.isupper():
            result += "_"
        result += letter.lower()
    return result.lstrip("_")


def camel_case(name):
    """Join the '_' parts, capitalizing each one after the first."""
    parts = name.split("_")
    result = parts[0]
    for part in parts[1:]:
        result += part.capitalize()
    return result


def match_case(model, word):
    """Upper-case the word if the model is upper case, else lower it."""
    if model.isupper():
        return word.upper()
    return word.lower()
