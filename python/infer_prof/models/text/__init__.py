"""Text to token ids and back: tokenizers from folders and from GGUFs, and chat templates."""
