import pytest


@pytest.fixture
def refusal(run):
    """The one line with which the command refuses."""

    def refusal(*arguments):
        result = run(*arguments)
        assert (result.status, result.out, result.err.count("\n")) == (2, "", 1), result
        return result.err

    return refusal
