"""The work that is done when the user names none. It is apart from the experiments so that `--help` can quote it."""

PROMPT_TOKENS = 256
NEW_TOKENS = 16
REPEAT = 5
WARMUP = 1
LOAD_NOISE = 0.02
"""The standard deviation of a time between two loads of one model, on a quiet machine."""
QUESTION = "The capital of France is"
KV_SEED = 42
KV_NEW_TOKENS = 32
KV_MAX_LOSS_PERCENT = 5.0
