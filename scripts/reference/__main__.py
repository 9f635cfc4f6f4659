"""`python scripts/reference FOLDER` writes the API reference there, from the built package."""

import sys
from pathlib import Path

import docstrings
import headers

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
(folder / "cpp.md").write_text(headers.page(Path(__file__).resolve().parents[2] / "include"))
(folder / "python.md").write_text(docstrings.page())
