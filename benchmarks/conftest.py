import pytest

from dcl_fast.cli.process_settings import configure_process
from dcl_fast.devices import resolve_device

configure_process()  # or page faults on their temporaries would slow the baselines severalfold


def pytest_addoption(parser):
    parser.addoption("--device", default="auto", help="cpu or cuda")


@pytest.fixture(scope="session")
def device(request):
    return resolve_device(request.config.getoption("--device"))
