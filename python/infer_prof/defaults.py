"""The work that is done when the user names none. It is apart from the experiments so that `--help` can quote it."""

PROMPT_TOKENS = 256
NEW_TOKENS = 16
REPEAT = 5
WARMUP = 1
NOISE_PERCENT = 10.0
QUESTION = "The capital of France is"
