"""Runs the code of a Markdown page as written, from top to bottom, in the current folder.

    python pages.py PAGE.md [--python-only]

| A block                           | Is                                                        |
|-----------------------------------|-----------------------------------------------------------|
| that starts with `# NAME.SUFFIX`  | saved under that name                                     |
| `python`                          | run in the page's one namespace. A RuntimeWarning fails   |
| `text`, right after a Python one  | what that block must print                                |
| `sh`                              | run by bash                                               |
| `console`                         | commands after `$ `, each with what it must print         |
| after `<!-- not run: REASON -->`  | passed over, as is a block in any other language          |

In what must be printed, `...` stands for any text. A command must succeed, unless the page shows
an `error:` for it. `--python-only` is for several ranks, in the folder that a whole run has left.
"""

import contextlib
import doctest
import io
import re
import subprocess
import sys
import warnings
from pathlib import Path

BLOCK = re.compile(
    r"^(?P<skip><!-- not run: [^\n]+ -->\n+)?```(?P<language>\w*)\n(?P<code>.*?)^```\n"
    r"(?:\n```text\n(?P<output>.*?)^```\n)?",
    re.DOTALL | re.MULTILINE,
)
COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*\n)((?:(?!\$ ).*\n)*)", re.MULTILINE)
FILE_NAME = re.compile(r"# ([\w-]+\.\w+)\n")


def compare(shown, printed, where):
    printed = re.sub(r" +$", "", printed, flags=re.MULTILINE)
    if not doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS):
        sys.exit(f"{where} shows:\n{shown}\nbut the code prints:\n{printed}")


def run_shell(script, where, should_fail=False):
    # This torchrun is that of the tests' own Python, wherever its script was installed.
    preamble = 'torchrun() { python -m torch.distributed.run "$@"; }\n'
    command = ["bash", "-e", "-o", "pipefail", "-c", preamble + script]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if bool(done.returncode) != should_fail:
        sys.exit(f"{where} ends with status {done.returncode}:\n{script}\n{done.stdout}")
    return done.stdout


def run_page(page, is_python_only):
    """Returns the number of blocks that were run."""
    text, namespace, count = page.read_text(), {"__name__": "__main__"}, 0
    for block in BLOCK.finditer(text):
        language, code = block["language"], block["code"]
        line = text.count("\n", 0, block.start("code"))
        where = f"{page}:{line}"
        if block["skip"] or (is_python_only and (language != "python" or FILE_NAME.match(code))):
            continue
        if name := FILE_NAME.match(code):
            Path(name[1]).write_text(code)
            continue
        if language == "python":
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                # The blank lines make a traceback name the page's own line.
                exec(compile("\n" * line + code, page, "exec"), namespace)
            print(printed.getvalue(), end="", flush=True)
            if block["output"] is not None:
                compare(block["output"], printed.getvalue(), where)
        elif language == "sh":
            run_shell(code, where)
        elif language == "console":
            for command, shown in COMMAND.findall(code):
                compare(shown, run_shell(command, where, "error:" in shown), where)
        else:
            continue
        count += 1
    return count


if __name__ == "__main__":
    warnings.simplefilter("error", RuntimeWarning)
    # Any trainer may get this warning on a busy machine.
    warnings.filterwarnings("ignore", "the trainer waited for data")
    if not run_page(Path(sys.argv[1]), "--python-only" in sys.argv):
        sys.exit(f"{sys.argv[1]} has no code to run")
