"""The advice for a missing extra fits the package that is installed."""

import pytest

from batchicl.utils import extras


@pytest.mark.parametrize(
    ("package", "extra", "command"),
    [
        ("batchicl", "serve", "pip install 'batchicl[serve]'"),
        ("batchicl-light", "serve", "pip install 'batchicl-light[serve]'"),
        ("batchicl-light", "plots", "pip uninstall batchicl-light && pip install 'batchicl[plots]'"),
    ],
)
def test_a_missing_extra_is_named_for_the_installed_package(package, extra, command, tmp_path, monkeypatch):
    folder = tmp_path / f"{package.replace('-', '_')}-1.0.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text(f"Name: {package}\nVersion: 1.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(extras, "find_spec", lambda module: None)
    assert extras.missing(extra).endswith(f"needs an extra: {command}")
