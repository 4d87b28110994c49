"""A pytest plugin that suits Python to JAX's tracing, which takes most of the tests' time."""

import gc

import pytest


def pytest_collection_finish():
    gc.freeze()  # What the imports have made stays to the end, so the collector need not visit it.


def in_one_block(function, *args):
    """CPython keeps frames in blocks of 16 KiB, and maps or unmaps one whenever a call crosses an
    edge. Tracing goes hundreds of frames deep. This frame is so large that it gets a block of
    1 MiB, whose other half holds all those above it."""
    return function(*args)


in_one_block.__code__ = in_one_block.__code__.replace(co_stacksize=2**16)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item, nextitem):
    runner = item.config.pluginmanager.get_plugin("runner")
    return in_one_block(runner.pytest_runtest_protocol, item, nextitem)
