"""From finished runs to tables, figures and a page."""

import os
import sys

# A notebook's commands inherit a backend that we may lack, and we draw only to files.
if "ipykernel" not in sys.modules:
    os.environ.pop("MPLBACKEND", None)
