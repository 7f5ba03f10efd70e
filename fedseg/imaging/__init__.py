"""3-D images: file formats, geometry and resampling."""

import sys
from importlib import import_module

# nibabel imports pydicom if it can, which takes 0.2 s, only to parse a rare extension of the NIfTI header.
if "pydicom" not in sys.modules:
    sys.modules["pydicom"] = None  # type: ignore[assignment]
    try:
        import_module("nibabel")
    finally:
        del sys.modules["pydicom"]
