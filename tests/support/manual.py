"""Extract and execute the code blocks and shell commands of the README and the pages in docs/."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
DOCS_DIRECTORY = ROOT / "docs"
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# A code block that begins with this comment is never executed.
CLOUD_ONLY_COMMENT = "# Needs a cloud"


def list_pages(root=ROOT):
    """Return the paths of the README and of each page in `root`/docs.

    Raises:
        FileNotFoundError: If there are no pages. Pytest would skip the tests that they parametrize.
    """
    pages = sorted((root / "docs").glob("*.md"))
    if not pages:
        raise FileNotFoundError(f"No Markdown pages in {root / 'docs'}")
    return [root / "README.md", *pages]


PAGES = list_pages()


def read_code_blocks(page):
    """Return `(language, source)` for each fenced code block of `page`, except cloud-only ones."""
    return [
        (language, source)
        for language, source in CODE_BLOCK.findall(page.read_text("utf-8"))
        if not source.startswith(CLOUD_ONLY_COMMENT)
    ]


def split_commands(script):
    """Return the argv of each command in the shell `script`, joining continuation lines."""
    lines = script.replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True) for line in lines]


def list_commands(pages=PAGES):
    """Return `(page, argv)` for each shell command in `pages`.

    Raises:
        ValueError: If there are no commands. Pytest would skip the tests that they parametrize.
    """
    commands = []
    for page in pages:
        for language, source in read_code_blocks(page):
            if language == "sh":
                commands += [(page, argv) for argv in split_commands(source)]
    if not commands:
        raise ValueError(f"No shell commands in {[page.name for page in pages]}")
    return commands


def is_tested_elsewhere(argv):
    """Return whether CI, the installation test or a runner test executes the command `argv`."""
    if argv[0] == "make":
        return bool(re.search(rf"(?m)^make {argv[1]}( |$)", (ROOT / ".ci/run").read_text()))
    return argv[:2] in (["pip", "install"], ["beam-epca", "stream"]) or "--runner" in argv


def run_command(argv, cli):
    assert argv[0] == "beam-epca"
    # Like the other inputs, the generated sample is smaller than in the manual.
    size_flags = ["--rows=400"] if argv[1] == "sample" else []
    cli(*argv[1:], *size_flags, output=None)


def run_page(page, cli):
    """Execute the Python and shell blocks of `page` in order, and return the Python globals."""
    namespace = {"__name__": "__main__"}
    executed_count = 0
    for language, source in read_code_blocks(page):
        if language == "python":
            exec(source, namespace)
            executed_count += 1
        elif language == "sh":
            for argv in split_commands(source):
                if not is_tested_elsewhere(argv):
                    run_command(argv, cli)
                    executed_count += 1
    assert executed_count > 0, f"{page.name} has no executable examples"
    return namespace
