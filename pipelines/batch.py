"""`beam-epca fit` as a script, for launchers that require one. It takes the same flags:

python pipelines/batch.py --input 'visits/*.txt' --output out --components 64
"""

import sys

from beam_epca.cli.main import run

if __name__ == "__main__":
    run(["fit", *sys.argv[1:]])
