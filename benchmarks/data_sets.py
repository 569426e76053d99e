"""Time and peak memory of `gguf imatrix --chunks 32` on datasets of 1 MB and 1 GB, in each format."""

import argparse
import csv
import gzip
import io
import json
import os
import sys
from pathlib import Path

from benchmarks.workspace import GGUF, generated, heading, measure, python, row, shown
from ggufkit.corpus.shipped import calibration_text

KINDS = ("prose.txt", "chinese.txt", "data.jsonl", "data.json", "data.csv", "data.jsonl.gz", "data.parquet")
CHINESE = "今天天气很好所以我们去公园散步然后在图书馆读书"  # without spaces or line breaks


def records():
    """About 1 MB of them."""
    text = calibration_text() * 3
    return [
        {"instruction": text[at : at + 300], "output": text[at + 300 : at + 1000]}
        for at in range(0, 800_000, 1000)
    ]


def parts(name):
    """The file's start, the bytes that are repeated, and its end."""
    lines = [json.dumps(record, ensure_ascii=False) for record in records()]
    if name.endswith(".txt"):
        return b"", (CHINESE * 14_000 if name == "chinese.txt" else calibration_text() * 3).encode(), b""
    if name.endswith(".json"):
        return b"[", ",".join([*lines, ""]).encode(), lines[0].encode() + b"]"
    if name.endswith(".csv"):
        csv.writer(text := io.StringIO()).writerows(record.values() for record in records())
        return b"instruction,output\r\n", text.getvalue().encode(), b""
    data = "\n".join([*lines, ""]).encode()
    return b"", gzip.compress(data) if name.endswith(".gz") else data, b""


def write(path, size):
    if path.suffix == ".parquet":
        import pyarrow as pa
        from pyarrow import parquet

        table = pa.Table.from_pylist(records())
        table = pa.concat_tables([table] * round(size / table.nbytes))
        # One row group is the hardest to read a little of.
        parquet.write_table(table, path, row_group_size=len(table), use_dictionary=False, compression="none")
        return
    start, block, end = parts(path.name)
    with path.open("wb") as file:
        file.writelines([start, *[block] * max(round(size / len(block)), 1), end])


def processor_seconds():
    times = os.times()
    return times.children_user + times.children_system


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--work-dir", type=Path, default=Path(".cache/benchmarks"))
    options = parser.parse_args()
    options.work_dir.mkdir(parents=True, exist_ok=True)
    model = generated(options.work_dir / "small-1", "small_checkpoint", 1)
    output = options.work_dir / "data-imatrix.gguf"
    heading("File", "1 MB", "1 GB")
    for name in options.only:
        path, costs = options.work_dir / name, []
        for size in (10**6, 10**9):
            python("-m", "benchmarks.data_sets", "write", path, size)
            command = [
                *GGUF,
                "imatrix",
                model,
                "-f",
                path,
                "--chunks",
                32,
                "-t",
                options.threads,
                "-o",
                output,
            ]
            before = processor_seconds()
            cost = measure(command, writes=output)
            costs.append(f"{shown(cost)}, {processor_seconds() - before:.3g} s of CPU")
            path.unlink()
        row(f"`{name}`", *costs)


if __name__ == "__main__":
    if sys.argv[1:2] == ["write"]:
        write(Path(sys.argv[2]), int(sys.argv[3]))
    else:
        main()
