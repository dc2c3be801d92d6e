"""A task: the examples, labels and wording that a caller gives to `fit`, checked and completed with defaults.

Start with `task.Task`, which the rest of the library passes around, and `kinds.TaskKind`, which holds all that differs
between classification, multi-label classification, generation and span extraction. Nothing here imports torch.

The task and its wording:
    task                `Task`, made by `Task.parse`
    kinds               the four kinds of task
    spec                `TaskSpec`, the options of `fit`
    defaults            the options that the caller left out
    saved_wording       a saved task's options, as defaults for new examples
    template            the prompt's template, and `Fields`, the type of one text
    inputs              plain lists from DataFrames, arrays and the like

Labels:
    classes             the classes that labels name, and their wording in prompts
    spelling            variants and misspellings of a label
    indicators          tables with a column of 0s and 1s for each label
    levels              classes that form a tree, such as teams and their reasons
    renaming            renaming, merging and retiring classes
    markers             labels such as -1, which likely mean "no label"
    ordering            the order of classes such as ratings
    prior               each class's share of real texts

Spans and JSON answers:
    spans               an example's spans, checked against its text
    span_forms          `Span`, and the forms in which callers write one
    span_words          the words and affixes on whose edges spans start and end
    span_counting       offsets that a tool counted in another way, such as in bytes
    structured          JSON answers and their schema
    copied              JSON fields whose values are copied from the text
    numbers, marks      numbers as people write them, with their signs and scales

Texts:
    unlabelled          bounded samples of unlabelled texts
    copies              near copies of a text
    sentences           sentences, and the boilerplate that all classes share
    non_answers         texts without content, such as "n/a"
    languages           a warning of languages that the examples lack
    html_tags, markup   whether a text is HTML, and the text that it shows
    marked_up_examples  whether a task is about the markup itself
"""
