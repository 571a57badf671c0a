"""`beam-epca stream` as a script, for launchers that require one. It takes the same flags:

python pipelines/stream.py --input incoming --model out/model --output scored
"""

import sys

from beam_epca.cli.main import run

if __name__ == "__main__":
    run(["stream", *sys.argv[1:]])
