"""Evaluation, explanations, and the studies from the papers. Users reach them through `batchicl.analysis`.

Methods are compared on cells, where a cell is one method's run on one draw of a task's examples:

    evaluation.py          `evaluate`, which checks the request, plans the cells and runs them.
    methods.py             Turns the names of methods into aggregators.
    baselines.py           Uses the LM without aggregation: zero-shot, or with an ordinary prompt.
    runner.py              Fits a model for each cell.
    cells.py               Draws a cell's examples, and times and caches its answers.
    scoring.py             Measures answers, for each kind of task.
    report.py              `Report`, which averages the measures over draws.

These look into a fitted model:

    explanations.py        `explain`, `influence`, `nearest_examples` and `mislabelled_examples`.
    word_effects.py        Leaves out each word of a text, for `explain`.
    explanation_report.py  Holds and prints what `explain` returns.
    bootstrap.py           `uncertainty`, from resampling the examples.
    views.py               `view_scores`, which takes the reader's logits apart.
    layers.py              `layer_sweep`, `meta_gradients` and `induction_scores`.

These ask how many examples a task needs:

    shot_counts.py         `shots_needed`, which measures it on labelled rows.
    spectral.py            `spectral_shots`, which guesses it from unlabelled texts.

plots.py draws the pictures for all three groups.
"""
