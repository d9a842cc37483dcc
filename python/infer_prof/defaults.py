"""The defaults and limits that both `--help` and the measuring need."""

PROMPT_TOKENS = 256
NEW_TOKENS = 16
REPEAT = 5
WARMUP = 1
LOAD_NOISE = 0.02
"""The standard deviation of a time between two loads of one model, on a quiet machine."""

WEIGHT_TYPES = ("f32", "f16", "bf16", "q8_0", "q4_0", "q4_k_m", "iq4_nl", "iq4_xs", "mxfp4")
"""The names in `_core.file_types()`, for `--help` and for reading reports, which don't load the engine."""
SMALLER_WEIGHT_TYPES = ("q8_0", "q4_k_m")
"""Those worth advising, the most exact first. Q4_0 is hardly smaller than Q4_K_M, and loses several times as much."""

MAX_TOKENS = 1 << 22
MAX_BATCH = 4096
MAX_THREADS = 1024
MAX_REPEAT = 100_000
MAX_SEED = 2**64 - 1

GGML_BATCH_SIZE = 512
GGML_CONTEXT_STEP = 256
"""llama.cpp rounds the cache of each sequence to this."""
