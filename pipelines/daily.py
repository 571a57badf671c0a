"""`beam-epca update` as a script, for launchers that require one. It takes the same flags:

python pipelines/daily.py --input today --state state --partition 2027-01-31 --output out
"""

import sys

from beam_epca.cli.main import run

if __name__ == "__main__":
    run(["update", *sys.argv[1:]])
