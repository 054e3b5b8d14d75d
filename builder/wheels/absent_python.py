"""What uv is given as its interpreter. It answers uv's query with the image's version, and a path that cannot exist.

It runs as a script, with that version and then uv's own arguments.
"""

import io
import json
import sys
from contextlib import redirect_stdout

PATH = "/dev/null/no-python"


def _answer(release: str, query: str) -> str:
    with redirect_stdout(io.StringIO()) as printed:
        exec(query, {})
    answer = json.loads(printed.getvalue())
    answer["sys_executable"] = answer["sys_base_executable"] = PATH
    # uv would pass over a source package that needs a newer Python than the one it builds with.
    answer["markers"].update(
        python_full_version=release, implementation_version=release, python_version=release.rpartition(".")[0]
    )
    return json.dumps(answer)


if __name__ == "__main__":
    print(_answer(sys.argv[1], sys.argv[-1]))
