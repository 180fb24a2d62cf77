"""The classes of docs/extending.md, as the manual prints them."""

import re
from types import SimpleNamespace

from support import ROOT

_names = {}
_page = (ROOT / "docs/extending.md").read_text()
for _block in re.findall(r"^```python\n(.*?)^```", _page, re.DOTALL | re.MULTILINE)[:-1]:
    exec(_block, _names)
own = SimpleNamespace(**_names)
