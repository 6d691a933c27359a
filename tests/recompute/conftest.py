import pytest
import torch


@pytest.fixture(autouse=True)
def _use_deterministic_algorithms():
    """On a GPU, two runs are otherwise not bitwise equal."""
    torch.use_deterministic_algorithms(torch.cuda.is_available())
    yield
    torch.use_deterministic_algorithms(False)
