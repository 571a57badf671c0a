"""`beam-epca project` as a script, for launchers that require one. It takes the same flags:

python pipelines/project.py --input 'new/*.txt' --model out/model --output scored
"""

import sys

from beam_epca.cli.main import run

if __name__ == "__main__":
    run(["project", *sys.argv[1:]])
