import pytest

from relpos_jax.diagnostics import tpu_compiler
from relpos_jax.errors import InputError


@pytest.mark.parametrize(
    ("version", "is_stale"), [("0.0.4", False), ("0.0.4.1", False), ("0.0.42", True)]
)
def test_a_libtpu_that_an_upgrade_of_jax_left_behind_is_refused(
    tmp_path, monkeypatch, version, is_stale
):
    for folder in ("libtpu", f"libtpu-{version}.dist-info"):
        (tmp_path / folder).mkdir()
    (tmp_path / "libtpu/libtpu.so").touch()
    (tmp_path / folder / "METADATA").write_text(f"Name: libtpu\nVersion: {version}\n")
    monkeypatch.setattr(tpu_compiler, "libtpu_requirement", lambda: "libtpu==0.0.4.*")
    if is_stale:
        with pytest.raises(InputError, match=r"has libtpu 0\.0\.42.*needs libtpu==0\.0\.4\.\*"):
            tpu_compiler._library_in(str(tmp_path))
    else:
        assert tpu_compiler._library_in(str(tmp_path)) == tmp_path / "libtpu/libtpu.so"
