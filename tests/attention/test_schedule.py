"""Which heads share the last section of the tile scheduler."""

from types import SimpleNamespace

import pytest

from jaxplay._attention.lowering.schedule import schedule
from jaxplay._runtime import device
from jaxplay._runtime.arguments import fast_divmod


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    ("heads", "megabytes", "in_last"),
    [(16, 8, 7), (16, 32, 1), (4, 32, 4)],
    ids=["two waves", "what the cache holds", "all, if they start together"],
)
def test_the_last_section(heads, megabytes, in_last):
    call = SimpleNamespace(
        sizes=SimpleNamespace(batch=1), is_masked=True, bias=None, device=device.current_device()
    )
    assert schedule(call, heads, 64, megabytes << 20)["last_section_heads"] == fast_divmod(in_last)
