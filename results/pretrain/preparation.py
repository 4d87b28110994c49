"""Writes preparation.csv: python results/pretrain/preparation.py EMPTY_FOLDER > preparation.csv

Each corpus is 4 KB stretches of the novels, all different. Each row is measured in a new process.
"""

import itertools
import json
import os
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path

PUBLISHED = "openai-community/gpt2"


def write(file: str, megabytes: str) -> None:
    import pyarrow
    import pyarrow.parquet

    from relpos_jax.data import downloads, sources, text

    books = downloads.locate("books", list(sources.DATA_SETS["books"].sha256))
    whole = "\n".join(line for book in books for line in text.read_lines(book))
    starts = (i * 4001 % (len(whole) - 4000) for i in range(int(megabytes) * 250))
    rows = [{"text": whole[at : at + 4000]} for at in starts]
    if file.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)  # One row group.
    else:
        with open(file, "w") as lines:
            lines.writelines(f"{json.dumps(row)}\n" for row in rows)


def measure(file: str, tokenizer: str) -> None:
    from etils import epath

    from relpos_jax import config as configs
    from relpos_jax.tasks.language_model import LanguageModel

    config = configs.load("pretrain_124m", {"data.train": file, "data.held_out_bytes": 500_000})
    config.data.update(tokenizer=tokenizer, vocab_kind="word", vocab_size=50_000)
    seconds = []
    for _ in ("new", "resumed"):
        task, start = LanguageModel(config, epath.Path(file).parent / "run"), time.process_time()
        task.prepare()
        seconds.append(time.process_time() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    start = time.process_time()
    tokens = sum(batch["targets"].size for batch in itertools.islice(task.batches(0), 40))
    speed = tokens / (time.process_time() - start) / 1e6
    print(f"{seconds[0]:.1f},{peak:.0f},{seconds[1]:.2f},{speed:.0f}")


def main(folder: str) -> None:
    cases = [(x, size, "") for x in ("jsonl", "parquet") for size in ("100", "1000")]
    print("format,megabytes,tokenizer,seconds,peak_mib,resume_seconds,million_tokens_per_second")
    for suffix, size, tokenizer in [*cases, ("parquet", "100", PUBLISHED)]:
        (case := Path(folder, "case")).mkdir()
        file, environment = f"{case}/corpus.{suffix}", {"XDG_CACHE_HOME": str(case)}
        environment["HF_HOME"] = os.environ.get("HF_HOME", f"{Path.home()}/.cache/huggingface")
        subprocess.run([sys.executable, __file__, "write", file, size], check=True)
        print(f"{suffix},{size},{tokenizer or 'words'},", end="", flush=True)
        command = [sys.executable, __file__, "measure", file, tokenizer]
        subprocess.run(command, check=True, env=os.environ | environment)
        shutil.rmtree(case)


if __name__ == "__main__":
    if len(sys.argv) == 2:
        main(sys.argv[1])
    else:
        {"write": write, "measure": measure}[sys.argv[1]](*sys.argv[2:])
