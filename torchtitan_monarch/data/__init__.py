"""Reads training data from local files. Nothing here knows of TorchTitan; the loaders are in `recipes`.

files.py            Which files a path names. documents.py reads text, JSON lines and Parquet from them.
text_files.py       The text loader's files, and how it tells mended files from other data.
sources.py          A source of the indexed loader, as numbered rows of tokens. order.py shuffles rows.
token_files.py      A source's files that hold token ids already.
prepared.py         A source's documents or conversations, tokenized once into files.
chat.py             Conversations as tokens. chat_date.py keeps the date that a template writes.
"""
