import pytest


@pytest.fixture(params=["spark", pytest.param("remote", marks=[pytest.mark.slow, pytest.mark.extended])])
def equipped(request):
    """As for the other jobs, but a job on events through Spark Connect takes too long for CI."""
    return request.getfixturevalue(request.param)
