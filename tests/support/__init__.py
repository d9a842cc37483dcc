"""What the tests build and start: tiny models, GGUF files and peers."""
