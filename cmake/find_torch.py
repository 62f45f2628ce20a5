"""Prints the directory and the version of the torch to build against, or nothing if there is none.

That is the torch that this Python imports, or else the one that pip's build isolation hides.
"""

import importlib.util
import os
import runpy
import sys
from pathlib import Path

# pip isolates a build with these variables, and runs it with the Python that it is installing into.
ISOLATION_VARIABLES = {"PYTHONPATH", "PYTHONNOUSERSITE"}

if (spec := importlib.util.find_spec("torch")) and spec.origin:
    root = Path(spec.origin).parent.resolve()
    print(root, runpy.run_path(str(root / "version.py"))["__version__"], sep=";")
elif os.environ.keys() >= ISOLATION_VARIABLES:
    unisolated_environment = {
        name: value for name, value in os.environ.items() if name not in ISOLATION_VARIABLES
    }
    os.execve(sys.executable, [sys.executable, __file__], unisolated_environment)
