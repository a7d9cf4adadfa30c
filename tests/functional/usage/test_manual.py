"""The code in the README and the manual, as users start it."""

import re

import pytest

from tests.launch import ROOT, torchrun

pytestmark = pytest.mark.timeout(900)


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/losses.md", "docs/lora.md", "docs/prefixes.md"])
def test_the_manuals_code(tmp_path, page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    (tmp_path / "page.py").write_text("\n".join(blocks))
    assert "'loss':" in torchrun(tmp_path / "page.py")


@pytest.mark.slow
def test_the_manuals_family(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/families.md").read_text(), re.DOTALL)
    (tmp_path / "page.py").write_text("\n".join([f"import os; os.chdir({str(tmp_path)!r})", *blocks]))
    assert "the same as transformers" in torchrun(tmp_path / "page.py")
