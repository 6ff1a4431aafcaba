"""From finished runs to tables, figures and a page."""

import os
import sys

if (
    "ipykernel" not in sys.modules
):  # a notebook's commands inherit a backend that we may lack, and we draw only to files
    os.environ.pop("MPLBACKEND", None)
