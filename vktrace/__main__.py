"""`python -m vktrace`."""

import sys

from vktrace.cli import main

sys.exit(main())
