from casing import camel_case, match_case, snake_case


def test_snake_case():
    assert snake_case("MyName") == "my_name"
    assert snake_case("getX") == "get_x"


def test_camel_case():
    assert camel_case("my_long_name") == "myLongName"
    assert camel_case("get_x") == "getX"


def test_match_case():
    assert match_case("HEY", "Bye") == "BYE"
    assert match_case("hey", "Bye") == "bye"
