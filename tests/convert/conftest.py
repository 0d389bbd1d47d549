import pytest

from support.conversion import saved, small_wan


@pytest.fixture(scope="session")
def wan(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("wan") / "wan.safetensors", small_wan(), {"author": "someone"})


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out" / "converted.safetensors"
