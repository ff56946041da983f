import pytest

pytest.register_assert_rewrite("ops.support")


@pytest.fixture(scope="session")
def case():
    from ops.support import lopsided_case

    return lopsided_case()
