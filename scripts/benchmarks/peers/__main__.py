"""The peers, each with the model, batch and optimizer of our recipe. Prints one figure as JSON.

This runs in the peers' own environment: `python peers MODULE.FUNCTION FOLDER [ARGUMENT]...`.
"""

import json
import pkgutil
import sys
from pathlib import Path

name, folder, *arguments = sys.argv[1:]
print(json.dumps(pkgutil.resolve_name(name)(Path(folder), *arguments)))
