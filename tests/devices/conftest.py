import warnings

import pytest

from tests.helpers import on_cpu


@pytest.fixture(autouse=True)
def _on_host_devices(request):
    if not request.node.get_closest_marker("filterwarnings"):
        warnings.filterwarnings("error", ".*do the same work")
    with on_cpu():
        yield
