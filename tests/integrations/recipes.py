"""The code of the recipes in docs/integrations."""

import re
import sys
from pathlib import Path
from types import ModuleType

PAGES = Path(__file__).parents[2] / "docs" / "integrations"


def recipe(heading, page="recipes.md"):
    """Run the first code block under `heading`, and return what it defined."""
    section = (PAGES / page).read_text().split(f"\n## {heading}\n")[1]
    module = sys.modules["recipe"] = ModuleType("recipe")  # so that its classes can be pickled
    exec(re.search(r"```py(?:thon)?\n(.*?)```", section, re.DOTALL)[1], vars(module))
    return module
