"""`--host`, `--container` and `--pod`: send a recorder to where the server runs, and bring its files back.

    here                                                       there
    recorders.py ─ connection.py ─ place.py's command ─▶ boot.py ─ recorder.py ─ capture/take.py

One command's standard input and output carry everything (channel.py): the recorder's code (bundle.py), keys,
progress, questions and files.
"""
