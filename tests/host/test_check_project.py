"""Which pyproject.toml stops a check."""

import pytest

from interop._check import ignores


@pytest.mark.parametrize(
    "content",
    [
        b"[project\nname = ",
        b"\xff\xfe[",
        b'dependencies = [\n  "gpu-interop[check]",\n[broken',
        b"[tool.interrogate]\nignore = []",
        b'[project.entry-points."interop.adapters"]\nwarp = "x"',
    ],
)
def test_a_file_with_no_table_of_ours_is_passed_over(tmp_path, content):
    (tmp_path / "pyproject.toml").write_text('[tool.interop.check]\nignore = ["op:above"]')
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/pyproject.toml").write_bytes(content)
    assert ignores.of_project(tmp_path / "inner") == ["op:above"]


@pytest.mark.parametrize(
    "table",
    [
        "tool.interop.checks",
        "tool.interop.checker",
        "tool.interop",
        "tool.interop-check",
        "tool.interop_check",
        "tool.gpu-interop.check",
        "tool.introp.check",
        "tools.interop.check",
        "interop.check",
    ],
)
def test_a_misspelt_table_is_an_error(tmp_path, table):
    (tmp_path / "pyproject.toml").write_text(f'[{table}]\nignore = ["op:x"]')
    with pytest.raises(ValueError, match=r"Write .tool.interop.check"):
        ignores.of_project(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        '[tool.interop]\ncheck.ignore = ["op:x"]',
        '[tool]\ninterop = {check = {ignore = ["op:x"]}}',
        'tool.interop.check.ignore = ["op:x"]',
        '[ tool."interop".check ]\nignore = ["op:x"]',
    ],
)
def test_every_spelling_of_the_table_is_read(tmp_path, text):
    (tmp_path / "pyproject.toml").write_text(text)
    assert ignores.of_project(tmp_path) == ["op:x"]
