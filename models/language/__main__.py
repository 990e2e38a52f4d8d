import argparse
import os
import tempfile
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

from models import language
from models.language import job

parser = argparse.ArgumentParser(description=language.__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--backend", default="auto")
with tempfile.TemporaryDirectory() as scratch:
    job.run(Path(scratch), parser.parse_args().backend)
