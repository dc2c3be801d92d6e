"""Time batchicl beside the other ways to use the same LM, with the same threads and queries.

Stock transformers runs in `--dtype`. So does the reader if that names one, and otherwise it takes its default of int8.

python benchmarks/speed --data DATA         # real tasks, from DATA/eval and DATA/generation
python benchmarks/speed --synthetic 1b      # a random Llama and made-up words; nothing is downloaded
"""

import argparse
from pathlib import Path

import application
import engines
import scenarios
import synthetic
import torch
import transformers
from timing import Bench

from batchicl import AutoBatchICL
from batchicl.data.tasks import TaskData

# A CPU gets fewer queries than an accelerator, so that a run takes minutes on either. Both are rough choices.
CPU_QUERIES = 32
ACCELERATOR_QUERIES = 512
SCENARIOS = scenarios.ALL | application.ALL | {"engines": engines.engines}


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--data", type=Path)
    source.add_argument("--synthetic", choices=synthetic.SIZES)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M", help="with --data; a Llama-like one")
    parser.add_argument("--device", type=torch.device, help="(default: the best there is)")
    parser.add_argument("--dtype", choices=["auto", "float32", "bfloat16"], default="auto")
    parser.add_argument(
        "--only", nargs="+", choices=SCENARIOS, help="(default: all; with --synthetic, those that load nothing)"
    )
    parser.add_argument("--encoder", help="a sentence encoder to time beside the reader")
    parser.add_argument(
        "--queries",
        type=int,
        help=f"(default: {CPU_QUERIES} on a CPU, else {ACCELERATOR_QUERIES}); slow methods get a part",
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cappr-python", help="the Python of an environment with cappr-requirements.txt")
    return parser.parse_args()


def main() -> None:
    flags = parse_flags()
    if flags.synthetic:
        model = synthetic.model(flags.synthetic, flags.dtype, flags.device)
        tasks = synthetic.task
    else:
        model = AutoBatchICL.from_pretrained(flags.model, device=flags.device, dtype=flags.dtype, progress=False)

        def tasks(name: str) -> TaskData:
            return TaskData.load(next(flags.data.glob(f"*/{name}")))

    device = model.lm.device
    queries = flags.queries or (CPU_QUERIES if device.type == "cpu" else ACCELERATOR_QUERIES)
    bench = Bench(model, tasks, queries, flags.repeats, None if flags.synthetic else flags.cappr_python)
    if flags.encoder:
        from sentence_transformers import SentenceTransformer

        bench.encoder = SentenceTransformer(flags.encoder, device=str(device))
    print(
        f"{flags.synthetic or flags.model}, {model.lm.dtype}, {device}, {torch.get_num_threads()} threads, "
        f"torch {torch.__version__}, transformers {transformers.__version__}"
    )
    for name in flags.only or (scenarios.ALL if flags.synthetic else SCENARIOS):
        with torch.no_grad():
            SCENARIOS[name](bench)


if __name__ == "__main__":
    main()
