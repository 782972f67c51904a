import pytest
from loader_helpers import write_mixed_size_config


@pytest.fixture
def mixed_size_config(tmp_path):
    return write_mixed_size_config(tmp_path)
