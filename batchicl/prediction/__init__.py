"""The way from a model's logits to its answers, shared by every model. Nothing here needs an LM or torch.

Start with these three:

    model.py             `Model`, the user's handle, which predicts and can be corrected and calibrated.
    predictor.py         `Predictor`, one fit, which takes texts through the steps below.
    predictions.py       `Scores`, a model's raw output, and `Predictions`, the table of answers.

Before scoring, the message is found among greetings, footers and quotes:

    splitting.py         Splits a text into passages.
    boilerplate.py       Measures each passage's words and layout, with the weights in relevance.safetensors.
    greetings.py         Recognises a text that is only a greeting.
    passages.py          Selects the passages that decide, and combines their scores.

After scoring, rules turn the scores into answers:

    rules.py             Estimates the class prior, and gives a copy of an example that example's labels.
    abstention.py        Finds the confidence threshold that guarantees a target precision.
    calibration.py       Keeps the labelled rows on which that threshold is set.
    levels.py            Gives the answer and the confidence at each level of a tree of classes.
    extraction.py        Makes spans and JSON answers from a tagger's output.

These judge the answers:

    metrics.py           Scores predictions against true labels.
    cross_validation.py  Answers each example with a model that was fitted without it.
    accuracy.py          Estimates from those answers the accuracy on new texts.
    seen_texts.py        Recognises the texts that a model has learned from, and their near copies.
    gold.py              Keeps the labelled rows that no compared model has learned from.
    class_names.py       Matches the classes of several models and of those rows, however they are spelled.
    marking.py           Marks a model's answers to those rows as right or wrong.
    intervals.py         Gives intervals for a score, and for the difference between two scores.
"""
