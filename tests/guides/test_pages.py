"""The runner of the guides fails when a page is wrong."""

import sys
from pathlib import Path

import pytest
import support

RUNNER = Path(__file__).with_name("pages.py")


@pytest.mark.parametrize(
    ("page", "complaint"),
    [
        ("```python\nprint(1)\n```\n\n```text\n2\n```\n", "but the code prints:\n1"),
        ("Words.\n\n```python\nx = 1\n1 / 0\n```\n", 'page.md", line 5'),
        ("```python\nimport warnings\nwarnings.warn('odd', RuntimeWarning)\n```\n", "odd"),
        ("```console\n$ echo a\na\n$ echo b \\\n  c\nb ... d\n```\n", "prints:\nb c"),
        ("```console\n$ echo error: no\nerror: no\n```\n", "ends with status 0"),
        ("```sh\nfalse\ntrue\n```\n", "ends with status 1"),
        ("<!-- not run: a reason -->\n```sh\nfalse\n```\n", "has no code to run"),
    ],
)
def test_a_wrong_page_fails(tmp_path, page, complaint):
    (tmp_path / "page.md").write_text(page)
    assert (
        complaint in support.run(sys.executable, RUNNER, "page.md", cwd=tmp_path, status=1).stderr
    )
