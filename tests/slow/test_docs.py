import pytest
from helpers import ROOT, run_python, snippets

PAGES = ["README.md", *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")))]
NEED_A_SETTING = ("Tokenizer", "pyembed.spark", "pyembed.distributed")  # their own tests run these


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)])
def test_snippets_run(page, tmp_path):
    code = [text for text in snippets(page) if not any(word in text for word in NEED_A_SETTING)]
    assert "Traceback" not in run_python("\n".join(code), cwd=tmp_path).stderr
