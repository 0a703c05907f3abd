import pytest

from support.models import random_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("model"))
