"""The code of docs/integrations/recipes.md."""

import re
from pathlib import Path
from types import SimpleNamespace

PAGE = Path(__file__).parents[2] / "docs" / "integrations" / "recipes.md"


def recipe(heading):
    """Run the first code block under `heading`, and return what it defined."""
    section = PAGE.read_text().split(f"\n## {heading}\n")[1]
    names = {}
    exec(re.search(r"```py(?:thon)?\n(.*?)```", section, re.DOTALL)[1], names)
    return SimpleNamespace(**names)
