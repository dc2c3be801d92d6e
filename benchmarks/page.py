"""How soon the labelling page shows the next text after a key, while its model is busy. It needs Chromium.

python benchmarks/page.py TASK_FOLDER
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from playwright.sync_api import sync_playwright

from batchicl.data.tasks import TaskData
from batchicl.options import DEFAULT_MODEL

# From the key's own time stamp to the frame after the text has changed.
TIMER = """() => {
    window.delays = [];
    addEventListener("keydown", (event) => (window.pressed = event.timeStamp), true);
    const note = () => requestAnimationFrame(() => delays.push(performance.now() - pressed));
    new MutationObserver(note).observe(document.getElementById("text"), {childList: true});
}"""


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--answers", type=int, default=60)
    flags = parser.parse_args()
    rows = TaskData.load(flags.task).pool().first(1_000)
    label_of = {text["text"].strip(): str(label) for text, label in zip(rows.texts, rows.labels, strict=True)}
    classes = sorted(set(label_of.values()))[:9]
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        pd.DataFrame({"text": [text for text in label_of if label_of[text] in classes]}).to_csv(Path(folder, "in.csv"))
        command = [sys.executable, "-m", "batchicl", "label", "in.csv", "--output=labels.jsonl", "--no-browser"]
        command += ["--no-disk-cache", f"--model={flags.model}", "--classes", *classes]
        with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as process:
            try:
                page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
                page.goto(process.stderr.readline().split()[2])
                page.get_by_text("Reading a sample").wait_for(timeout=300_000)
                page.evaluate(TIMER)
                for _ in range(flags.answers):
                    page.keyboard.press(str(classes.index(label_of[page.inner_text("#text").strip()]) + 1))
                    page.wait_for_timeout(1_000)
                delays = page.evaluate("delays")
            finally:
                process.terminate()
    median, high = np.percentile(delays, [50, 95])
    print(f"{len(delays)} texts: {median:.0f} ms in the median, and {high:.0f} ms at the 95th percentile.")


if __name__ == "__main__":
    main()
