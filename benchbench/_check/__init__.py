"""Rules and verdicts, for `check` and for the `gate` that stops early."""
