"""Published models against transformers and a PyTorch loop. It needs the torch extra.

python scripts/check_transformers.py [MODEL ...]
"""

import sys
import tempfile
from pathlib import Path

from references.finetuning import compare

MODELS = [
    "google/vit-base-patch16-224",
    "facebook/dinov2-small",
    "microsoft/resnet-50",
    "distilbert/distilbert-base-uncased",
    "sentence-transformers/all-MiniLM-L6-v2",
]
LIMITS = {"logits": 1e-4, "losses": 1e-3, "statistics": 1e-3, "resumed": 0}

failed = False
for name in sys.argv[1:] or MODELS:
    with tempfile.TemporaryDirectory() as folder:
        differences = compare(name, Path(folder))
    print(
        f"{name}:", ", ".join(f"{what} {gap:.1e}" for what, gap in differences.items()), flush=True
    )
    failed |= any(not differences[what] <= limit for what, limit in LIMITS.items())
sys.exit(failed)
