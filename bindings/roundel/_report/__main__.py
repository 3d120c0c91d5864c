"""Makes a report's page. The `roundel` command runs it, with the path of the page."""

import sys
from pathlib import Path

from roundel._report.publishing import publish

sys.exit(0 if publish(Path(sys.argv[1])) else 1)
