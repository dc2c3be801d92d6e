site_name: batchicl
site_description: Order-invariant few-shot learning with any Hugging Face causal language model

# Each page is a file of its own name, so that the built site can be read from disk with no server.
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/

# `make site` builds with --strict, which turns each of these warnings into a failure.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # the site loads nothing from other hosts
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - navigation.tabs

extra_css:
  - site.css

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

nav:
  - Home: index.md
  - Library:
      - Tutorial: library/tutorial.md
      - How to:
          - library/read-latents.md
          - library/choose-an-aggregator.md
          - library/write-an-aggregator.md
          - library/describe-a-task.md
          - library/use-unlabelled-texts.md
          - library/change-the-examples.md
          - library/generate.md
          - library/extract.md
          - library/train.md
          - library/save-and-share.md
          - library/evaluate-and-analyse.md
          - library/choose-a-model.md
          - library/use-a-gpu.md
          - library/coming-from-transformers.md
          - library/use-scikit-learn.md
      - Reference:
          - Aggregators: library/aggregator-reference.md
          - Tasks, limits and glossary: library/task-reference.md
          - Extraction and JSON: library/extraction-reference.md
          - Training: library/training-reference.md
          - Saves and privacy: library/saving-reference.md
          - Analysis: library/analysis-reference.md
          - Models: library/model-reference.md
  - Application:
      - Tutorial: app/tutorial.md
      - How to:
          - app/label-a-file.md
          - app/fit-and-check.md
          - app/score-a-model.md
          - app/learn-from-a-teacher.md
          - app/answer-a-file.md
          - app/answer-only-when-sure.md
          - app/summarise-a-file.md
          - app/answer-large-files.md
          - app/serve.md
      - Reference:
          - Commands and output: app/command-reference.md
          - Input files: app/input-reference.md
          - Labelling: app/labelling-reference.md
          - Summaries: app/summary-reference.md
          - Teachers: app/teacher-reference.md
          - Students: app/student-reference.md
          - Server: app/server-reference.md
  - Results: results.md
  - API: api.md
  - Development: development.md
