"""Result files, and the documentation tables that are written from them.

`python -m benchmarks.results` rewrites every table from the result files.
"""

import json
import re
import subprocess
import sys
from pathlib import Path

from benchmarks.common import describe_hardware

REPOSITORY_ROOT = Path(__file__).parent.parent
RESULTS_DIRECTORY = Path(__file__).with_name("measurements")
DOCUMENT_PATH = REPOSITORY_ROOT / "docs" / "benchmarks.md"


def run_git(*arguments):
    return subprocess.check_output(["git", "-C", REPOSITORY_ROOT, *arguments])


def describe_commit():
    """Return the short hash of HEAD, marked if the measured source differs from it."""
    is_modified = run_git("status", "--porcelain", "--", "client", "models", "server")
    commit = run_git("rev-parse", "--short", "HEAD").decode().strip()
    return f"{commit} (modified)" if is_modified else commit


def format_table(columns, rows):
    lines = [columns, ["---"] * len(columns), *rows]
    return "\n".join("| " + " | ".join(map(str, cells)) + " |" for cells in lines)


def render_result(result):
    """Return the Markdown of a result file. Each column has a key and a format specification."""
    columns = result["columns"]
    rows = [
        [column["format"].format(**row) if column["key"] in row else "" for column in columns]
        for row in result["rows"]
    ]
    table = format_table([column["title"] for column in columns], rows)
    source = f"Commit {result['commit']}, on {result['processor']}: `{result['command']}`."
    return "\n\n".join([source, table, *result["notes"]])


def replace_section(document, name, text):
    """Return `document` with `text` between the begin and end comments of section `name`."""
    pattern = re.compile(f"(?<=<!-- begin {name} -->\n).*?(?=<!-- end {name} -->)", re.DOTALL)
    if not pattern.search(document):
        raise ValueError(f"the document has no section {name!r}")
    return pattern.sub(lambda _: text + "\n", document)


def render_document():
    document = DOCUMENT_PATH.read_text()
    for path in sorted(RESULTS_DIRECTORY.glob("*.json")):
        document = replace_section(document, path.stem, render_result(json.loads(path.read_text())))
    return document


def report_result(name, columns, rows, notes=(), *, write):
    """Print a result. With `write`, also save it and rewrite its table in the documentation.

    Each of `columns` is a title and a format string whose first field is the column's key.
    """
    module = sys.modules["__main__"].__spec__.name
    arguments = ["people/" if Path(value).is_dir() else value for value in sys.argv[1:]]
    keyed_columns = [
        {"title": title, "key": re.search(r"{(\w+)", template)[1], "format": template}
        for title, template in columns
    ]
    result = {
        "commit": describe_commit(),
        "processor": describe_hardware(),
        "command": " ".join(["python -m", module, *arguments]),
        "columns": [
            column for column in keyed_columns if any(column["key"] in row for row in rows)
        ],
        "rows": rows,
        "notes": list(notes),
    }
    print(f"\n{render_result(result)}\n", flush=True)
    if write:
        RESULTS_DIRECTORY.mkdir(exist_ok=True)
        (RESULTS_DIRECTORY / f"{name}.json").write_text(json.dumps(result, indent=1) + "\n")
        DOCUMENT_PATH.write_text(render_document())


if __name__ == "__main__":
    DOCUMENT_PATH.write_text(render_document())
