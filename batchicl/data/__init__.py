"""Reading users' files and task folders, and writing tables. Nothing here needs torch.

A file becomes a `Table`, a table's labelled part becomes `Rows`, and rows become a `Task` or a `TaskData`.

From a file to a table (start at `reading.read_table`):
    table           `Table`, which streams the rows of any format
    reading         chooses the reader for a source
    text_encoding   finds the encoding of a text file
    delimited       reads CSV and its relatives
    sheets          reads Excel workbooks
    records         reads JSON and JSON Lines
    arrow           reads Parquet files and Hugging Face data sets
    documents       reads whole documents as rows, and joins tables
    header          finds the header under any title
    extra_headers   sets aside second and repeated headers
    nested          makes columns of fields within JSON objects
    exports         flattens the exports of labelling tools
    labels_sheet    reads the labels file that `batchicl label` and `suggest` write
    labels_input    finds the file that a labels file's rows came from

From a table to labelled rows (start at `examples.read_rows`):
    rows            `Rows`, the texts with their labels and row numbers
    columns         finds the text and label columns
    labelled        reads texts and labels from cells
    label_sets      reads several labels for a row
    levels          reads label columns that are the levels of a tree
    json_answers    reads answers that are JSON objects
    spans           reads spans, given as offsets or as token tags
    missing_labels  handles values such as -1 that may mean "no label"

From rows to a task:
    examples        builds the examples, corrections and calibration rows of a model
    typed_labels    matches labels that were typed as text to a task's classes
    descriptions    reads the descriptions of labels
    gold            reads the labelled rows on which saved models are scored
    tasks           loads tasks with training and test rows, for evaluation and training

Output:
    writing         writes CSV, JSON Lines, Parquet and Excel files
    highlighting    shows spans as HTML
"""
