import jax
import pytest

from relpos_jax.core.backends import blockwise
from tests.conformance import override


@pytest.fixture
def small_tiles(monkeypatch):
    """Makes a few dozen tokens span several tiles of blockwise attention."""
    override(monkeypatch, blockwise, "TILE", 8)
    override(monkeypatch, blockwise, "SLAB_LOGITS", 64)


@pytest.fixture
def platform(request, monkeypatch):
    """Takes the branches of another platform, if one is named."""
    if not request.param:
        return

    def choose(*args, default, **branches):
        return branches.get(request.param, default)(*args)

    override(monkeypatch, jax.lax, "platform_dependent", choose)
    override(monkeypatch, blockwise, "TPU_TILE", 8)
    override(monkeypatch, blockwise, "GPU_TILE_LOGITS", 256)
    override(monkeypatch, blockwise, "GPU_LEAST_TILE", 8)
