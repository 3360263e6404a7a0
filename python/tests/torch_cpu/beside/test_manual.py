import pytest
from support import examples_of, run_python

EXAMPLES = [
    pytest.param(code, id=f"{page}-{number}")
    for page in ("README.md", "docs/python.md")
    for number, code in enumerate(examples_of(page))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_the_manuals_examples_run_to_their_end(code):
    assert run_python(f"{code}print('end')").endswith("end\n")
