"""Sets up JAX before any test imports it. Child processes inherit the same settings."""

import importlib.util
import logging
import os
import runpy
import signal
from pathlib import Path

import pytest

pytest_plugins = ["tests.accelerator", "tests.compiling", "tests.tracing"]

ROOT = Path(__file__).parent.parent
STARTUP = ROOT / "tests/startup"
IN_CI = os.environ.get("CI") == "true"

os.environ.update(
    JAX_PLATFORMS="cpu",
    JAX_NUM_CPU_DEVICES="4",
    # Most of the suite's time is spent compiling small programs, so keep every one.
    JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
    # Keep google-auth and TFDS from asking a cloud metadata server who we are.
    NO_GCE_CHECK="true",
    HF_DATASETS_OFFLINE="1",
    # Each core has a worker already, so the threads of BLAS and PyTorch would only spin.
    OMP_NUM_THREADS="1",
    PYTHONPATH=os.pathsep.join(filter(None, [str(ROOT), str(STARTUP), os.getenv("PYTHONPATH")])),
)
runpy.run_path(str(STARTUP / "sitecustomize.py"))
if os.environ.get("RELPOS_TEST_PLATFORM") != "tpu":
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"  # Likewise libtpu, which must ask only on a real TPU.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(ROOT / ".pytest_cache" / "xla"))
for name in ("RELPOS_DATA_DIR", "RELPOS_GPU_COMPILER"):
    if os.environ.get(name):  # Tests change directory.
        os.environ[name] = os.path.abspath(os.environ[name])
# A shell starts background jobs with Ctrl-C ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def data_dir():
    """The folder of public data sets that `RELPOS_DATA_DIR` names."""
    folder = os.environ.get("RELPOS_DATA_DIR")
    if not folder or not Path(folder).is_dir():
        pytest.skip("needs the public data sets: set RELPOS_DATA_DIR to their folder")
    return Path(folder)


@pytest.fixture(scope="session", autouse=True)
def keep_the_tests_corpora_out_of_the_users_cache(tmp_path_factory):
    # The hub's models stay where they are.
    usual = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser()
    os.environ.setdefault("HF_HOME", str(usual / "huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def restore_the_table_of_schemes_and_withdraw_consent():
    from relpos_jax.runs import code
    from relpos_jax.schemes import SCHEMES

    before = dict(SCHEMES)
    yield
    SCHEMES.clear()
    SCHEMES.update(before)
    code.trusted.set(False)
    code.allowed.set(())


@pytest.fixture(autouse=True)
def let_the_trainer_log_again():
    yield
    logging.getLogger("relpos_jax.training").setLevel(logging.NOTSET)  # `relpos check` quiets it.


def has_gpu_compiler():
    installed = any(importlib.util.find_spec(f"jax_cuda{n}_plugin") for n in (12, 13))
    return installed or bool(os.environ.get("RELPOS_GPU_COMPILER"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("libtpu") and not os.environ.get("RELPOS_LIBTPU"):
        pytest.skip("needs the TPU compiler: see docs/tpu.md")
    if item.get_closest_marker("gpu_compiler") and not has_gpu_compiler():
        pytest.skip("needs the GPU compiler: see docs/gpu.md")


def pytest_collection_modifyitems(config, items):
    if os.environ.get("RELPOS_WITHOUT_LIBTPU"):
        config.hook.pytest_deselected(items=[x for x in items if x.get_closest_marker("libtpu")])
        items[:] = [x for x in items if not x.get_closest_marker("libtpu")]
    items.sort(key=lambda item: not item.get_closest_marker("first"))


def fail_if_skipped_in_ci(report):
    if IN_CI and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"CI must run every test, but this one did not. {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_if_skipped_in_ci((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return fail_if_skipped_in_ci((yield))
