import sys

from ort_ops.cli import main

sys.exit(main())
