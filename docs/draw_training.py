"""Draws training.png from the table in results.md: python docs/draw_training.py"""

from pathlib import Path

from batchicl.utils import drawing

HERE = Path(__file__).parent


def paint(figure):
    lines = (HERE / "results.md").read_text(encoding="utf-8").partition("| 400 rows |")[2].partition("\n\n")[0]
    (*tasks, _), _, *rows = ([cell.strip(" *`") for cell in line.strip("| ").split("|")] for line in lines.splitlines())
    table, axes = {name: cells for name, *cells in rows}, figure.subplots()
    for offset, name in ((-0.2, "finetune"), (0.2, "lora")):
        gains = [float(table[name][at]) - float(table["fit"][at]) for at in range(len(tasks))]
        axes.bar_label(axes.bar([at + offset for at in range(len(tasks))], gains, 0.4, label=name), fmt="%+.1f")
    axes.axhline(0, color="0.3", linewidth=0.8)
    axes.set_xticks(
        range(len(tasks)), [f"{a}\nlora: {b} min" for a, b in zip(tasks, table["minutes for `lora"], strict=False)]
    )
    axes.set(ylabel="points of accuracy over fit, on 400 rows")
    axes.legend()


drawing.draw(HERE / "training.png", paint)
