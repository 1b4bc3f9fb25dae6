"""The backend for GPUs. torch is slow to import, so `choose` comes here only if it must."""
