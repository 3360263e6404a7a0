import re
from pathlib import Path

import pytest
from support import run_python

TOP = Path(__file__).parents[4]
EXAMPLES = [
    pytest.param(code, id=f"{page}-{number}")
    for page in ("README.md", "docs/python.md")
    for number, code in enumerate(re.findall(r"(?s)```python\n(.*?)```", (TOP / page).read_text()))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_the_manuals_examples_run_to_their_end(code):
    assert run_python(f"{code}print('end')").endswith("end\n")
