"""llama.cpp's format, read as if it were a Hugging Face folder."""
